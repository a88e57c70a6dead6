"""A backend that downloads, compiles and loads its model only when a prompt needs it."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from sightrank._util.forks import PerProcess
from sightrank.documents.lazy_image import LazyImage
from sightrank.errors import SightrankError
from sightrank.vlm.base import Backend, Capabilities, LogprobOutput, ModelInfo, Prompt

logger = logging.getLogger(__name__)

_PRELOAD_PROMPT = Prompt((), ("?",))


class LazyBackend:
    """A proxy for a `Backend`. Its `name`, `context_length` and `capabilities` need neither the model nor its files.

    Args:
        name: The model's name.
        context_length: The model's context in tokens.
        get_capabilities: Returns the capabilities that the backend will declare.
        describe_model: Returns the backend's `info`. It may download the model, but doesn't load it.
        open_backend: Loads the model. It is called again only if it has failed.
        can_preload: Returns whether `open_backend` needs neither a download nor a compilation.
    """

    def __init__(
        self,
        name: str,
        context_length: int,
        get_capabilities: Callable[[], Capabilities],
        describe_model: Callable[[], ModelInfo],
        open_backend: Callable[[], Backend],
        can_preload: Callable[[], bool] = lambda: False,
    ) -> None:
        self._can_preload = can_preload
        self._preload_thread: threading.Thread | None = None
        self.name = name
        self.context_length = context_length
        self._get_capabilities = get_capabilities
        self._describe_model = describe_model
        self._open_backend = open_backend
        self._lock = PerProcess(threading.Lock)
        self._backend: Backend | None = None

    @cached_property
    def capabilities(self) -> Capabilities:
        return self._get_capabilities()

    @cached_property
    def info(self) -> ModelInfo:
        return self._describe_model()

    @cached_property
    def tokenizer(self) -> Any | None:
        return self.load().tokenizer

    def load(self) -> Backend:
        """Return the real backend, and open it at the first call."""
        with self._lock():
            if self._backend is None:
                self._backend = self._open_backend()
            return self._backend

    def preload(self) -> None:
        """Start to load the decoder in another thread, if `can_preload` allows it. The process's exit waits for it."""
        if self._backend is None and self._preload_thread is None and self._can_preload():
            self._preload_thread = threading.Thread(target=self._run_preload, name="sightrank-preload")
            self._preload_thread.start()

    def compute_logprobs(self, prompts: Sequence[Prompt]) -> list[LogprobOutput]:
        return self.load().compute_logprobs(prompts) if prompts else []

    def prepare(self, prompts: Sequence[Prompt]) -> None:
        if prompts:
            self.load().prepare(prompts)

    def has_image_embeddings(self, image: LazyImage) -> bool:
        return self.load().has_image_embeddings(image)

    def _run_preload(self) -> None:
        try:
            self.compute_logprobs([_PRELOAD_PROMPT])  # the first inference also rearranges the weights
        except SightrankError as error:  # a request that needs the model gets the same error
            logger.debug("Preloading %s failed: %s", self.name, error)


def preload_backend(backend: Backend) -> None:
    """Hint that `backend` is likely to get a prompt soon. It returns at once."""
    if isinstance(backend, LazyBackend):
        backend.preload()


def load_backend(backend: Backend) -> Backend:
    """Return the real backend behind `backend` if that is lazy, or else `backend` itself."""
    return backend.load() if isinstance(backend, LazyBackend) else backend
