"""The amount of pending OCR and embedding that an update of the index does, after it has read the files."""

from enum import Enum, auto


class Workload(Enum):
    """A limit on the later stages of one update."""

    NONE = auto()
    BATCH = auto()  # one batch, which also shows whether the index can be written
    SHARE = auto()  # the bounded share of a search that doesn't wait
    ALL = auto()
