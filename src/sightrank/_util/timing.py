"""Measures the wall-clock time of a request's stages."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum, auto


class Stage(StrEnum):
    """The keys of `RerankResult.timings`, in the order in which the stages run."""

    INDEX = auto()
    RETRIEVE = auto()
    PREPROCESS = auto()
    PREFILTER = auto()
    SCORE = auto()
    FUSE = auto()
    HIGHLIGHT = auto()


class StageTimer:
    """Accumulates seconds by stage, and logs each measurement to `logger` at DEBUG level."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._seconds: dict[str, float] = {}

    @property
    def timings(self) -> dict[str, float]:
        """Seconds by stage name, for the stages that ran."""
        return {stage.value: self._seconds[stage] for stage in Stage if stage in self._seconds}

    @contextmanager
    def measure(self, stage: Stage) -> Iterator[None]:
        """Add the duration of the block to `stage`."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self._logger.debug("Stage %s took %.3f s.", stage, seconds)
        self.add_timings({stage: seconds})

    def add_timings(self, timings: Mapping[str, float]) -> None:
        """Add the seconds that a nested request measured."""
        for stage, seconds in timings.items():
            self._seconds[stage] = self._seconds.get(stage, 0.0) + seconds
