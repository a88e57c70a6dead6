"""Selects and opens the backend for a model on this machine.

The functions import each engine on demand, so that a process that uses the OpenVINO engine never imports torch.
"""

import json
import logging
import time
from pathlib import Path

from PIL import Image

from sightrank._util.disk import StrPath
from sightrank.documents.lazy_image import LazyImage
from sightrank.errors import InputError
from sightrank.runtime import graphs
from sightrank.runtime.checkpoint import Checkpoint, find_checkpoint
from sightrank.runtime.devices import select_default_device, should_compile
from sightrank.storage.store import Store
from sightrank.vlm.adapter import Adapter
from sightrank.vlm.base import SMOLVLM_FAMILIES, Backend, Capabilities, ModelInfo, Prompt, UserText
from sightrank.vlm.batched.backend import BatchedBackend, get_device_capabilities
from sightrank.vlm.smolvlm.frontend import SmolVlmFrontend

logger = logging.getLogger(__name__)

_QWEN_FAMILIES = ("qwen2_vl", "qwen3_vl", "qwen3_5")
_SMOLVLM_MAX_SIDE_PIXELS = 1024
_DEFAULT_MAX_SIDE_PIXELS = 1536  # a page then fills the paper's pixel budget


class _BlankImage(LazyImage):
    """The input of a warm-up."""

    name = digest = "blank"
    size = (64, 64)

    def load(self, max_side: int | None = None) -> Image.Image:
        return Image.new("RGB", self.size, "white")


def find_vlm(model: StrPath) -> Checkpoint:
    """Find a VLM's checkpoint, and download it if needed.

    Args:
        model: A local directory, or a model name on the Hugging Face Hub.

    Returns:
        The checkpoint, whose weights are not loaded yet.

    Raises:
        ModelError: The model can't be found, or is not a VLM that can run on this machine.
    """
    return find_checkpoint(model, _check_model)


def open_local_backend(
    checkpoint: Checkpoint, adapter: Adapter | None, device: str | None, dtype: str, max_side: int | None, store: Store
) -> Backend:
    """Load a VLM on the fastest backend that supports it.

    Args:
        checkpoint: The model.
        adapter: It applies to the prompts that set `uses_adapter`.
        device: A torch device, or None for the best available one.
        dtype: The name of a torch dtype, "int8" or "auto".
        max_side: The longest side of an input image in pixels, or None for the model family's default.
        store: The cache for image embeddings and the KV caches of prefixes.

    Returns:
        A `BatchedBackend` for SmolVLM and Qwen, and a `TransformersBackend` for any other model.

    Raises:
        InputError: `dtype` is "int8", but the model is not SmolVLM or the device is not an x86 CPU.
        ModelError: The model can't be loaded or compiled.
    """
    start_time = time.perf_counter()
    device = device or select_default_device(dtype)
    max_side = _resolve_max_side(checkpoint, max_side)

    if _should_use_openvino(checkpoint, device, dtype):
        backend = _open_openvino_backend(checkpoint, adapter, max_side, store)
    else:
        backend = _open_torch_backend(checkpoint, adapter, device, dtype, max_side, store)
    _log_model_load(backend, start_time)
    return backend


def describe_local_model(checkpoint: Checkpoint, device: str | None, dtype: str) -> ModelInfo:
    """Return the `info` of the backend that `open_local_backend` would open, without compiling or loading it."""
    device = device or select_default_device(dtype)
    if _should_use_openvino(checkpoint, device, dtype):
        return _build_model_info(checkpoint, device, "int8")

    from sightrank.runtime.loading import select_dtype

    return _build_model_info(checkpoint, device, select_dtype(device) if dtype == "auto" else dtype)


def is_model_compiled(checkpoint: Checkpoint, device: str | None, dtype: str) -> bool:
    """Return whether `open_local_backend` would run graphs that are compiled already."""
    from sightrank.vlm.smolvlm.openvino_engine import is_compiled

    return _should_use_openvino(checkpoint, device or select_default_device(dtype), dtype) and is_compiled(checkpoint)


def get_smolvlm_capabilities(device: str | None, dtype: str) -> Capabilities:
    """Return the `capabilities` of the backend that `open_local_backend` would open for a SmolVLM."""
    return get_device_capabilities(device or select_default_device(dtype))


def warm_up_backend(backend: Backend, *, has_adapter: bool) -> None:
    """Run each part of a local model once, so that all are compiled and loaded. No cache of the caller's changes."""
    if isinstance(backend, BatchedBackend):
        backend = backend.with_store(Store())
    suffix = (_BlankImage(), "Caption: ", UserText("A blank page", is_scored=True))
    prompts = [Prompt((), suffix)]
    if has_adapter:
        prompts.append(Prompt((), suffix, uses_adapter=True))
    backend.compute_logprobs(prompts)


def open_reference_backend(checkpoint: Checkpoint, batched_backend: BatchedBackend, max_side: int | None) -> Backend:
    """Open the transformers backend that `batched_backend` is compared with.

    Args:
        checkpoint: The model of `batched_backend`.
        batched_backend: Its weights are shared if it runs on torch.
        max_side: As for `open_local_backend`.

    Returns:
        A backend on the same device, without an adapter.

    Raises:
        ModelError: The model can't be loaded.
    """
    from sightrank.vlm.batched.torch_engine import BaseTorchEngine
    from sightrank.vlm.loading import load_vlm
    from sightrank.vlm.smolvlm.transformers_backend import TiledTransformersBackend
    from sightrank.vlm.transformers_backend import TransformersBackend

    start_time = time.perf_counter()
    engine = batched_backend.engine
    if isinstance(engine, BaseTorchEngine):
        processor = engine.processor
        model = engine.model
    else:
        processor, model = load_vlm(checkpoint, "cpu", "auto")

    info = _build_model_info(checkpoint, engine.device, str(model.dtype))
    backend_class = TiledTransformersBackend if checkpoint.family in SMOLVLM_FAMILIES else TransformersBackend
    backend = backend_class(processor, model, info, _resolve_max_side(checkpoint, max_side))
    _log_model_load(backend, start_time)
    return backend


def _check_model(name: str, directory: Path) -> None:
    # SmolVLM is always supported, and the check would import torch, which the OpenVINO engine doesn't need.
    config = json.loads((directory / "config.json").read_bytes())
    if config.get("model_type") not in SMOLVLM_FAMILIES:
        from sightrank.vlm.loading import check_model_support

        check_model_support(name, directory)


def _should_use_openvino(checkpoint: Checkpoint, device: str, dtype: str) -> bool:
    can_compile = checkpoint.family in SMOLVLM_FAMILIES and graphs.is_int8_supported(device)
    if dtype == "int8" and not can_compile:
        raise InputError(
            f'dtype="int8" runs SmolVLM on x86 CPUs only, not {checkpoint.family} on this {device}. Use dtype="auto".'
        )
    return can_compile and should_compile(checkpoint, device, dtype)


def _open_openvino_backend(checkpoint: Checkpoint, adapter: Adapter | None, max_side: int, store: Store) -> Backend:
    from sightrank.vlm.smolvlm.openvino_engine import OpenVinoEngine

    engine = OpenVinoEngine(checkpoint, adapter)
    info = _build_model_info(checkpoint, engine.device, engine.dtype)
    frontend = SmolVlmFrontend(engine, checkpoint.revision, max_side)
    return BatchedBackend(info, engine, frontend, store, adapter)


def _open_torch_backend(
    checkpoint: Checkpoint, adapter: Adapter | None, device: str, dtype: str, max_side: int, store: Store
) -> Backend:
    from sightrank.vlm.loading import load_vlm
    from sightrank.vlm.transformers_backend import TransformersBackend

    processor, model = load_vlm(checkpoint, device, dtype)
    info = _build_model_info(checkpoint, device, str(model.dtype))

    if checkpoint.family in SMOLVLM_FAMILIES:
        from sightrank.vlm.smolvlm.torch_engine import TorchEngine

        smolvlm_engine = TorchEngine(processor, model, adapter)
        smolvlm_frontend = SmolVlmFrontend(smolvlm_engine, checkpoint.revision, max_side)
        return BatchedBackend(info, smolvlm_engine, smolvlm_frontend, store, adapter)

    if checkpoint.family in _QWEN_FAMILIES:
        from sightrank.vlm.qwen.engine import QwenEngine
        from sightrank.vlm.qwen.frontend import QwenFrontend

        qwen_engine = QwenEngine(processor, model, adapter)
        store.memory_budget.reserve(qwen_engine.cache_budget_bytes)
        qwen_frontend = QwenFrontend(qwen_engine, checkpoint.revision, max_side)
        return BatchedBackend(info, qwen_engine, qwen_frontend, store, adapter)

    return TransformersBackend(processor, model, info, max_side, adapter)


def _build_model_info(checkpoint: Checkpoint, device: str, dtype: str) -> ModelInfo:
    return ModelInfo(checkpoint.name, checkpoint.revision, checkpoint.family, device, dtype.removeprefix("torch."))


def _resolve_max_side(checkpoint: Checkpoint, max_side: int | None) -> int:
    if max_side:
        return max_side
    return _SMOLVLM_MAX_SIDE_PIXELS if checkpoint.family in SMOLVLM_FAMILIES else _DEFAULT_MAX_SIDE_PIXELS


def _log_model_load(backend: Backend, start_time: float) -> None:
    engine = backend.engine if isinstance(backend, BatchedBackend) else backend
    info = backend.info
    logger.info(
        "Loaded VLM %s in %.2f s: device=%s, dtype=%s, engine=%s",
        info.name,
        time.perf_counter() - start_time,
        info.device,
        info.dtype,
        type(engine).__name__,
    )
