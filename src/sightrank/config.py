"""A reranker's options, and their validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from sightrank._util import limits
from sightrank._util.disk import StrPath
from sightrank.encoders.selection import EncoderChoice
from sightrank.errors import InputError
from sightrank.request import check_count
from sightrank.scoring.effort import Effort, EffortName, parse_effort

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
NO_ADAPTER = "none"

ReadoutName = Literal["auto", "supervised", "pointwise", "choice", "yes-no"]
DTypeName = Literal["auto", "int8", "bfloat16", "float16", "float32"]
Detail = int | Literal["auto"]

READOUT_NAMES: tuple[str, ...] = get_args(ReadoutName)
DTYPE_NAMES: tuple[str, ...] = get_args(DTypeName)
_LOW_EFFORT_READOUTS = ("auto", "pointwise")


@dataclass(frozen=True)
class RerankerConfig:
    """The arguments of `Reranker`, which describes them. An invalid one raises `InputError`."""

    model: StrPath | None
    readout: ReadoutName
    server: str | None
    adapter: StrPath | None
    encoders: EncoderChoice
    device: str | None
    dtype: DTypeName
    detail: Detail
    cache_dir: StrPath | None
    calibration: StrPath | None
    vlm_depth: int | None
    passes: int | None
    none_option: bool
    memory_gb: float | None
    disk_gb: float
    concurrency: int
    timeout: float
    effort: EffortName
    threads: int | None

    def __post_init__(self) -> None:
        _check_choice("readout", self.readout, READOUT_NAMES)
        _check_choice("dtype", self.dtype, DTYPE_NAMES)
        self.check_effort(parse_effort(self.effort))
        check_count("threads", self.threads)
        if self.passes is not None:
            _check_positive_integer("passes", self.passes)
        _check_positive_integer("concurrency", self.concurrency)
        check_count("vlm_depth", self.vlm_depth)
        if self.memory_gb is not None:
            _check_positive_number("memory_gb", self.memory_gb)
        _check_positive_number("disk_gb", self.disk_gb)
        _check_positive_number("timeout", self.timeout)
        self._check_detail()
        if self.server is not None:
            self._check_server_options()

    @property
    def max_side(self) -> int | None:
        """`detail` in pixels, or None if the backend chooses it."""
        return self.detail if isinstance(self.detail, int) else None

    @property
    def device_name(self) -> str | None:
        """`device` as a string, since callers also pass a `torch.device`."""
        return str(self.device) if self.device else None

    def check_effort(self, effort: Effort) -> None:
        """Raise `InputError` if `readout` can't work at `effort`."""
        if effort is Effort.LOW and self.readout not in _LOW_EFFORT_READOUTS:
            raise InputError(
                f'readout="{self.readout}" scores with the VLM alone, and effort="low" never runs the VLM. '
                'Use effort="medium" or "high", or leave readout out.'
            )

    def _check_detail(self) -> None:
        if self.detail != "auto" and self.max_side not in limits.DETAIL_RANGE:
            min_side = limits.DETAIL_RANGE[0]
            max_side = limits.DETAIL_RANGE[-1]
            raise InputError(f'detail must be "auto" or {min_side} to {max_side} pixels, not {self.detail!r}.')

    def _check_server_options(self) -> None:
        if self.adapter not in (None, NO_ADAPTER):
            raise InputError("An adapter runs on this machine only. Leave it out with server=.")
        if self.device is not None or self.dtype != "auto":
            raise InputError("device and dtype are the server's to set. Leave them out with server=.")


def _check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def _check_positive_integer(name: str, value: object) -> None:
    if not isinstance(value, int) or value <= 0:
        raise InputError(f"{name} must be a whole number above 0, not {value!r}.")


def _check_positive_number(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{name} must be a number above 0, not {value!r}.")
