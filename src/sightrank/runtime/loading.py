"""Loads a checkpoint with transformers, on the device and in the dtype that suit the hardware."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from sightrank.errors import ModelError
from sightrank.runtime import tensors

_MIN_BFLOAT16_MACOS_VERSION = (14, 0)


def select_torch_device() -> str:
    """Return the first available of "cuda", "mps" and "cpu"."""
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def select_dtype(device: str) -> str:
    """Return "bfloat16" if `device` supports it natively, else "float32". Emulation is several times slower."""
    if device.startswith("cuda"):
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.startswith("mps"):
        has_bfloat16 = torch.backends.mps.is_macos_or_newer(*_MIN_BFLOAT16_MACOS_VERSION)
    else:
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if has_bfloat16 else "float32"


def load_complete_model(model_class: Any, directory: Path, dtype: str, optional_prefix: str | None = None) -> Any:
    """Load a model, and fail on missing tensors, which transformers would initialize randomly.

    Args:
        model_class: A transformers class with `from_pretrained`.
        directory: The checkpoint's directory.
        dtype: The name of a torch dtype, or "stored" for the checkpoint's.
        optional_prefix: Tensors whose names start with it are not used, and may be missing.

    Returns:
        The model, on the CPU.

    Raises:
        ValueError: The checkpoint is missing a required tensor.
    """
    torch_dtype = "auto" if dtype == "stored" else dtype
    model, loading_info = model_class.from_pretrained(
        directory, dtype=torch_dtype, output_loading_info=True, trust_remote_code=False
    )

    missing_keys = loading_info["missing_keys"]
    if optional_prefix:
        missing_keys = [key for key in missing_keys if not key.startswith(optional_prefix)]
    if missing_keys:
        raise ValueError(f"the checkpoint is missing {len(missing_keys)} tensors, including {min(missing_keys)!r}")
    return model


@contextmanager
def guard_model_loading(model_name: str, device: str) -> Iterator[None]:
    """Run a block that loads a model, with the device lock held and transformers' output suppressed.

    Args:
        model_name: The model's name in the error message.
        device: The device that the block loads it on.

    Raises:
        ModelError: The block raised any exception.
    """
    with _suppress_transformers_output(), tensors.use_device(device, exclusive=True):
        try:
            yield
        except Exception as error:  # torch and transformers raise many types, including AssertionError
            raise ModelError(f"{model_name} can't be loaded on {device}: {str(error).strip()}") from error


@contextmanager
def _suppress_transformers_output() -> Iterator[None]:
    verbosity = transformers_logging.get_verbosity()
    had_progress_bar = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_progress_bar:
            transformers_logging.enable_progress_bar()
