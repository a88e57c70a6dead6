"""Device access for the torch engines: locking, free memory, and lossless transfers to and from NumPy."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import psutil
import torch
from torch import Tensor

from sightrank._util.forks import PerProcess
from sightrank._util.threads import get_default_thread_count, get_explicit_thread_count
from sightrank.errors import translate_model_errors

_SINGLE_THREADED_DEVICE = "mps"  # it crashes when two threads use it concurrently
_VOCABULARY_SLICE_ROWS = 1024  # a slice that fits the CPU cache converts several times as fast


class _TorchThreadGuard:
    """Protection for torch's global state against concurrent threads and forks."""

    def __init__(self) -> None:
        self._lock = PerProcess(threading.RLock)
        self._initial_pid = os.getpid()
        self._original_thread_count: int | None = None  # torch's own, while an explicit count replaces it

    def apply_thread_count(self) -> None:
        """Give torch the explicit thread count, or else lower its own to the default."""
        thread_count = get_explicit_thread_count()
        current_count = torch.get_num_threads()
        own_count = self._original_thread_count or current_count
        self._original_thread_count = own_count if thread_count else None
        if os.getpid() != self._initial_pid:
            torch.set_num_threads(1)  # in a forked child, torch would wait forever for the parent's OpenMP threads
            return
        thread_count = thread_count or min(own_count, get_default_thread_count())
        if thread_count != current_count:
            torch.set_num_threads(thread_count)

    def select_lock(self, device: str, is_exclusive: bool) -> AbstractContextManager[object]:
        if is_exclusive or device.startswith(_SINGLE_THREADED_DEVICE):
            return self._lock()
        return nullcontext()


# Process-wide, because torch's devices and thread pool are: rerankers must exclude each other too.
_thread_guard = _TorchThreadGuard()


@contextmanager
def use_device(device: str, *, exclusive: bool = False) -> Iterator[None]:
    """Run a block of tensor operations safely under threads and forks. Every such block must use it.

    Args:
        device: The device that the block uses. On MPS, blocks always hold a process-wide lock.
        exclusive: Hold that lock on any device, for a block that mutates shared state such as hooks or modes.

    Raises:
        ModelError: The model failed inside the block.
    """
    _thread_guard.apply_thread_count()
    with _thread_guard.select_lock(device, exclusive), translate_model_errors():
        yield


def to_host(tensor: Tensor) -> np.ndarray:
    """Convert to NumPy. bfloat16, which NumPy lacks, is reinterpreted as int16, which no other tensor here uses."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.int16)
    return tensor.cpu().numpy()


def from_host(array: np.ndarray, device: str) -> Tensor:
    """Convert to a tensor on `device`. It is the inverse of `to_host`."""
    tensor = torch.from_numpy(array)
    if tensor.dtype == torch.int16:
        tensor = tensor.view(torch.bfloat16)
    if device.startswith("cuda"):  # a copy from pageable memory would wait for the queued kernels
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def compute_float32_logits(hidden_states: Tensor, head_weight: Tensor) -> Tensor:
    """Compute logits in float32, because bfloat16 logits tie. Converting `head_weight` in slices bounds the memory."""
    weight_slices = head_weight.split(_VOCABULARY_SLICE_ROWS)
    logit_slices = [hidden_states.float() @ weight_slice.float().T for weight_slice in weight_slices]
    return torch.cat(logit_slices, -1)


def get_free_bytes(device: str) -> int:
    """Return the memory that is still available on `device`."""
    if device.startswith("cuda"):
        available_bytes, _ = torch.cuda.mem_get_info(device)
        return int(available_bytes)
    if device.startswith("mps"):
        return int(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    return int(psutil.virtual_memory().available)
