"""Selects a model's device and engine, without importing torch where possible."""

import os
import shutil
import sys

from sightrank.runtime import graphs
from sightrank.runtime.checkpoint import Checkpoint

MAX_UNCOMPILED_WEIGHT_BYTES = (
    40e6  # with dtype="auto", a model whose weights have at most this many bytes runs on torch
)
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd")  # NVIDIA's and AMD's


def select_default_device(dtype: str) -> str:
    """Return "cuda", "mps" or "cpu", whichever is the fastest device that can run `dtype`."""
    if dtype == "int8" or not _may_have_gpu():
        return "cpu"

    from sightrank.runtime.loading import select_torch_device

    return select_torch_device()


def should_compile(checkpoint: Checkpoint, device: str, dtype: str) -> bool:
    """Decide between compiled int8 graphs and torch, for a model whose architecture has an exporter.

    Args:
        checkpoint: The model.
        device: The device that it will run on.
        dtype: The user's option, which may be "auto".

    Returns:
        Whether `device` can run int8 graphs, and `dtype` is "int8", or "auto" for a large enough model.
    """
    if not graphs.is_int8_supported(device):
        return False
    if dtype == "auto":
        return checkpoint.weight_bytes > MAX_UNCOMPILED_WEIGHT_BYTES
    return dtype == "int8"


def _may_have_gpu() -> bool:
    """Look for a GPU driver, because importing torch to query it takes seconds."""
    if sys.platform == "darwin" or shutil.which("nvidia-smi"):
        return True
    return any(os.path.exists(path) for path in _GPU_DEVICE_FILES)
