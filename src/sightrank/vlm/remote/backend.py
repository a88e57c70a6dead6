"""Runs prompts on a model server, in parallel."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from threading import Lock
from typing import Any

import numpy as np

from sightrank._util.forks import PerProcess
from sightrank._util.parallel import map_concurrently
from sightrank._util.progress import track_progress
from sightrank._util.scheduling import yield_to_scheduler
from sightrank.documents.lazy_image import (
    LazyImage,
    PaperProtocolImage,
    build_data_url,
    build_thumbnail_url,
    encode_png,
)
from sightrank.storage.keys import (
    ImageUrlKey,
)
from sightrank.storage.store import Store
from sightrank.vlm.base import Backend, Capabilities, LogprobOutput, ModelInfo, Prompt
from sightrank.vlm.remote.connection import Connection
from sightrank.vlm.remote.dialects.base import Dialect
from sightrank.vlm.remote.dialects.detection import detect_dialect
from sightrank.vlm.remote.discovery import ServedModel

logger = logging.getLogger(__name__)

_LOCK_STRIPE_COUNT = 64  # each image is encoded once, and different images in parallel
_WORKERS_PER_REQUEST_SLOT = 4  # results are consumed in order, so with 1 a slow response would leave slots idle


def open_remote_backend(
    connection: Connection, served_model: ServedModel, max_side: int | None, store: Store
) -> Backend:
    """Detect the server's dialect, and return a backend for it.

    Args:
        connection: The connection to the server.
        served_model: The model to run.
        max_side: The maximum side of an image in pixels, or None to send images as the paper does.
        store: Caches the encoded images, in memory only.

    Returns:
        A backend whose `info.device` is the dialect's name.
    """
    dialect_class = detect_dialect(connection, served_model)
    logger.info("Using the %s dialect for the served model %s.", dialect_class.name, served_model.name)
    return RemoteBackend(connection, served_model, dialect_class, max_side, store)


class RemoteBackend:
    """A `Backend` on a model server."""

    tokenizer: Any | None = None

    def __init__(
        self,
        connection: Connection,
        served_model: ServedModel,
        dialect_class: type[Dialect],
        max_side: int | None,
        store: Store,
    ) -> None:
        self._connection = connection
        self._max_side = max_side
        self._store = store
        self._image_locks = PerProcess(lambda: [Lock() for _ in range(_LOCK_STRIPE_COUNT)])
        self._dialect = dialect_class(connection, served_model.name, self._get_image_url)

        self.context_length = served_model.context_tokens
        self.info = ModelInfo(served_model.name, revision=None, family="", device=dialect_class.name, dtype="server")
        self.capabilities = Capabilities(
            scores_spans=dialect_class.scores_spans,
            shares_batches=True,
            concurrency=connection.concurrency,
            has_costly_spans=True,
            is_decision_model=dialect_class.is_decision_model,
        )

    def compute_logprobs(self, prompts: Sequence[Prompt]) -> list[LogprobOutput]:
        max_workers = _WORKERS_PER_REQUEST_SLOT * self.capabilities.concurrency
        worker_count = min(max(len(prompts), 1), max_workers)

        outputs = []
        with closing(map_concurrently(self._fetch_logprobs, prompts, worker_count)) as pending_outputs:
            for _ in track_progress("Scoring", prompts):
                yield_to_scheduler()
                outputs.append(next(pending_outputs))
        return outputs

    def prepare(self, prompts: Sequence[Prompt]) -> None:
        images = list(chain.from_iterable(prompt.images for prompt in prompts))
        for image in track_progress("Encoding", images):
            yield_to_scheduler()
            self._get_image_url(image)

    def has_image_embeddings(self, image: LazyImage) -> bool:
        return self._store.memory_cache.touch(ImageUrlKey(image.digest)) is not None

    def _fetch_logprobs(self, prompt: Prompt) -> LogprobOutput:
        with self._connection.translate_parse_errors():
            output = self._dialect.fetch_logprobs(prompt)
        return replace(output, missing_label_count=int(np.isnan(output.label_logprobs).sum()))

    def _get_image_url(self, image: LazyImage) -> str:
        """Return the image's data URL. It is cached in memory only, because the cache directory stores no pixels."""
        lock = self._image_locks()[hash(image.digest) % _LOCK_STRIPE_COUNT]
        with lock:
            url = self._store.memory_cache.get(ImageUrlKey(image.digest))
            if url is None:
                url = self._encode_image(image)
                self._store.memory_cache.put(ImageUrlKey(image.digest), url, len(url), [image.owner])
            return url

    def _encode_image(self, image: LazyImage) -> str:
        if image.has_fixed_size:
            return build_data_url(encode_png(image.load()), "png")
        if self._max_side:
            return build_thumbnail_url(image, self._max_side)
        paper_image = image if isinstance(image, PaperProtocolImage) else PaperProtocolImage(image)
        return build_data_url(paper_image.to_jpeg())
