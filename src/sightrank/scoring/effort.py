"""The levels of effort, which trade a ranking's quality against its time."""

from enum import StrEnum
from typing import Literal

from sightrank.errors import InputError

EffortName = Literal["low", "medium", "high"]


class Effort(StrEnum):
    """How much work a ranking may do. The values are the public option's, and keys in calibration files."""

    LOW = "low"  # never loads the VLM
    MEDIUM = "medium"  # runs the VLM where it can change the top
    HIGH = "high"  # shows the VLM the image of every contender


def parse_effort(value: object) -> Effort:
    """Convert the option `effort`. Raise `InputError` if it is not the name of a level."""
    for effort in Effort:
        if isinstance(value, str) and value == effort.value:
            return effort
    raise InputError(f"effort must be one of {', '.join(Effort)}, not {value!r}.")
