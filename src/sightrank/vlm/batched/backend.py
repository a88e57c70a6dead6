"""Runs prompts on an engine, and computes each image's embeddings and each prefix's KV cache once."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sightrank._util.digests import hash_values
from sightrank._util.memory import release_idle_buffers
from sightrank._util.parallel import map_concurrently
from sightrank._util.progress import report_progress, track_progress
from sightrank._util.scheduling import yield_to_scheduler
from sightrank._util.threads import get_thread_count
from sightrank.documents.lazy_image import LazyImage
from sightrank.errors import ModelError
from sightrank.storage.arrays import ArrayEntry
from sightrank.storage.keys import (
    ArrayKey,
    PrefixKey,
    VlmImageKey,
)
from sightrank.storage.store import Store
from sightrank.vlm.adapter import Adapter
from sightrank.vlm.base import Capabilities, LogprobOutput, ModelInfo, Prompt, UserText
from sightrank.vlm.batched.batching import Batcher, PrefillJob
from sightrank.vlm.batched.engine import (
    IMAGE_TOKEN_ID,
    Array,
    Engine,
    Frontend,
    ImageEmbeddings,
    KvCache,
    get_cache_length,
    is_out_of_memory,
)
from sightrank.vlm.chat import RenderedPrompt, check_context_length

logger = logging.getLogger(__name__)

_CLOSING_TOKEN_COUNT = 5  # what truncation preserves: in Qwen's template, the tokens from <|im_end|> to the answer
_MAX_PREFETCHED_IMAGES = 6
_MIN_IMAGES_TO_RELEASE_BUFFERS = 5

type _EmbeddingsByDigest = dict[str, ImageEmbeddings]


@dataclass(frozen=True)
class _PromptPlan:
    """A prompt, split into the prefix that can be cached and its suffix."""

    prompt: Prompt
    rendered_prompt: RenderedPrompt
    prefix_key: PrefixKey
    prefix_images: list[LazyImage]
    suffix_images: list[LazyImage]


class BatchedBackend:
    """A backend that encodes images, prefills prefixes, and then prefills suffixes, each in batches."""

    def __init__(
        self, info: ModelInfo, engine: Engine, frontend: Frontend, store: Store, adapter: Adapter | None
    ) -> None:
        self.info = info
        self.engine = engine
        self._frontend = frontend
        self._store = store
        self._adapter = adapter

        self.context_length = frontend.context_length
        self.chat_tokenizer = frontend.chat_tokenizer
        self.tokenizer: Any | None = self.chat_tokenizer.tokenizer
        self._image_token_id = self.chat_tokenizer.tokenizer.token_to_id(frontend.image_token)

        self.capabilities = get_device_capabilities(engine.device)
        self._batcher = Batcher(engine, shares_batches=self.capabilities.shares_batches)

    def with_store(self, store: Store) -> BatchedBackend:
        """Return a backend on the same engine that caches in `store`."""
        return BatchedBackend(self.info, self.engine, self._frontend, store, self._adapter)

    def prepare(self, prompts: Sequence[Prompt]) -> None:
        for group in self._plan_groups(prompts):
            uncached_plans = []
            for plan in group.values():
                if plan.suffix_images or not self._store.arrays.has(plan.prefix_key):
                    uncached_plans.append(plan)
            self._compute_cacheable_inputs(uncached_plans)

    def has_image_embeddings(self, image: LazyImage) -> bool:
        return self._store.arrays.has(self._build_embeddings_key(image))

    def compute_logprobs(self, prompts: Sequence[Prompt]) -> list[LogprobOutput]:
        outputs_by_index: dict[int, LogprobOutput] = {}
        for group in self._plan_groups(prompts):
            plans = list(group.values())
            jobs = self._build_suffix_jobs(plans)
            outputs = self._run_suffix_jobs(plans, jobs)
            outputs_by_index.update(zip(group, outputs, strict=True))
        return [outputs_by_index[index] for index in range(len(prompts))]

    def build_suffix_jobs(self, prompts: Sequence[Prompt]) -> list[PrefillJob]:
        """Compute each prompt's prefix and image embeddings. Return the suffixes as jobs for another engine."""
        return self._build_suffix_jobs([self._plan_prompt(prompt) for prompt in prompts])

    def _plan_groups(self, prompts: Sequence[Prompt]) -> Iterator[dict[int, _PromptPlan]]:
        """Yield the plans, by prompt index, in groups of at most `engine.max_group_size`."""
        plans = [self._plan_prompt(prompt) for prompt in prompts]
        # Prefixes that are in memory run first, before new entries can evict them.
        is_uncached = [self._store.memory_cache.touch(plan.prefix_key) is None for plan in plans]
        order = sorted(range(len(plans)), key=lambda index: is_uncached[index])

        # A handle may have embeddings but no pixels, so mark this list's embeddings as the most recently used.
        for prompt in prompts:
            for image in prompt.images:
                self._store.memory_cache.touch(self._build_embeddings_key(image))

        group_size = self.engine.max_group_size
        for start in range(0, len(order), group_size):
            if len(order) > group_size:
                report_progress("Candidates", start, len(order))
            yield {index: plans[index] for index in order[start : start + group_size]}
        report_progress("Candidates", len(order), len(order))

    def _plan_prompt(self, prompt: Prompt) -> _PromptPlan:
        rendered_prompt = self.chat_tokenizer.render_prompt(prompt)
        images = prompt.images
        prefix_image_count = rendered_prompt.prefix.count(self._frontend.image_token)
        prefix_images = images[:prefix_image_count]
        image_digests = [image.digest for image in prefix_images]
        prefix_key = PrefixKey(hash_values(self._frontend.cache_namespace, rendered_prompt.prefix, image_digests))
        return _PromptPlan(prompt, rendered_prompt, prefix_key, prefix_images, images[prefix_image_count:])

    def _compute_cacheable_inputs(
        self, plans: list[_PromptPlan]
    ) -> tuple[dict[PrefixKey, KvCache], _EmbeddingsByDigest]:
        """Return each prefix's KV cache by `prefix_key`, and embeddings that cover the suffixes' images."""
        kv_caches, uncached_plans = self._get_cached_prefixes(plans)

        images = []
        for plan in uncached_plans:
            images += plan.prefix_images
        for plan in plans:
            images += plan.suffix_images
        embeddings = self._embed_images(images)

        kv_caches |= self._prefill_prefixes(uncached_plans, embeddings)
        return kv_caches, embeddings

    def _get_cached_prefixes(self, plans: list[_PromptPlan]) -> tuple[dict[PrefixKey, KvCache], list[_PromptPlan]]:
        """Return the cached KV caches by `prefix_key`, and one plan for each prefix that is not cached."""
        plans_by_key = {plan.prefix_key: plan for plan in plans}
        kv_caches = {}
        uncached_plans = []
        hit_count = 0
        for key, plan in plans_by_key.items():
            if not plan.rendered_prompt.prefix:
                kv_caches[key] = self.engine.empty_kv_cache
                continue
            kv_cache = self._read_cache(key)
            if kv_cache:
                kv_caches[key] = kv_cache
                hit_count += 1
            else:
                uncached_plans.append(plan)

        logger.debug("Prefix cache: %d hits, %d misses", hit_count, len(uncached_plans))
        return kv_caches, uncached_plans

    def _prefill_prefixes(self, plans: list[_PromptPlan], embeddings: _EmbeddingsByDigest) -> dict[PrefixKey, KvCache]:
        """Compute and cache the KV cache of each plan's prefix. Return them by `prefix_key`."""
        jobs = []
        for plan in plans:
            prefix_embeddings = [embeddings[image.digest] for image in plan.prefix_images]
            job = self._build_job(self.engine.empty_kv_cache, plan.rendered_prompt.prefix, prefix_embeddings)
            check_context_length(
                len(job.token_ids), plan.prompt.max_tokens or self.context_length
            )  # a prefix is never truncated
            job.extends_kv_cache = True
            jobs.append(job)
        self._batcher.run_jobs(jobs, "Reading")

        kv_caches = {}
        for plan, job in zip(plans, jobs, strict=True):
            should_persist = self._frontend.persists_kv_caches and not plan.prompt.is_query_first
            owners = _list_prefix_owners(plan)
            self._write_cache(plan.prefix_key, job.kv_cache, owners, should_persist=should_persist)
            kv_caches[plan.prefix_key] = job.kv_cache
        return kv_caches

    def _embed_images(self, images: list[LazyImage]) -> _EmbeddingsByDigest:
        """Return the embeddings of `images`, from the cache where possible."""
        images_by_digest = {image.digest: image for image in images}
        embeddings = {}
        uncached_images = []
        for digest, image in images_by_digest.items():
            cached_embeddings = self._read_cache(self._build_embeddings_key(image))
            if cached_embeddings:
                embeddings[digest] = cached_embeddings
            else:
                uncached_images.append(image)
        if images:
            logger.debug("Image embedding cache: %d hits, %d misses", len(embeddings), len(uncached_images))

        embeddings |= self._embed_uncached_images(uncached_images)
        if len(uncached_images) >= _MIN_IMAGES_TO_RELEASE_BUFFERS:
            release_idle_buffers()  # the vision encoder's buffers would stay allocated while the decoder needs its own
        return embeddings

    def _embed_uncached_images(self, images: list[LazyImage]) -> _EmbeddingsByDigest:
        """Encode and cache `images` in batches. Other threads preprocess the next images while the model runs."""
        frontend = self._frontend
        thread_count = min(_MAX_PREFETCHED_IMAGES, get_thread_count())
        image_inputs = map_concurrently(frontend.preprocess_image, images, thread_count)
        embeddings = {}
        batch_images = []
        batch_inputs = []
        for image, image_input in zip(track_progress("Encoding", images), image_inputs, strict=True):
            batch_images.append(image)
            batch_inputs.append(image_input)
            is_batch_full = self._estimate_batch_cost(batch_inputs) >= self.engine.max_vision_batch_cost
            if not is_batch_full and image is not images[-1]:
                continue

            for batch_image, image_embeddings in zip(batch_images, self._encode_batch(batch_inputs), strict=True):
                key = self._build_embeddings_key(batch_image)
                self._write_cache(key, image_embeddings, [batch_image.owner])
                embeddings[batch_image.digest] = image_embeddings
            batch_images = []
            batch_inputs = []
        return embeddings

    def _encode_batch(self, image_inputs: list[Any]) -> list[ImageEmbeddings]:
        """Run the vision encoder. If it runs out of memory, lower the engine's budget and retry in two halves."""
        yield_to_scheduler()
        logger.debug("Vision encoder batch: %d images", len(image_inputs))
        try:
            with self.engine.use_device():
                return self._frontend.encode_images(image_inputs)
        except ModelError as error:
            if len(image_inputs) == 1 or not is_out_of_memory(error):
                raise

        self.engine.max_vision_batch_cost = min(
            self.engine.max_vision_batch_cost, self._estimate_batch_cost(image_inputs) // 2
        )
        midpoint = len(image_inputs) // 2
        return self._encode_batch(image_inputs[:midpoint]) + self._encode_batch(image_inputs[midpoint:])

    def _estimate_batch_cost(self, image_inputs: list[Any]) -> int:
        return sum(self._frontend.estimate_cost(image_input) for image_input in image_inputs)

    def _build_suffix_jobs(self, plans: list[_PromptPlan]) -> list[PrefillJob]:
        kv_caches, embeddings = self._compute_cacheable_inputs(plans)
        jobs = []
        for plan in plans:
            kv_cache = kv_caches[plan.prefix_key]
            suffix_embeddings = [embeddings[image.digest] for image in plan.suffix_images]
            job = self._build_job(kv_cache, plan.rendered_prompt.suffix, suffix_embeddings, plan.prompt.max_tokens)
            self._set_targets(job, plan)
            jobs.append(job)
        return jobs

    def _build_job(
        self, kv_cache: KvCache, text: str, image_embeddings: list[ImageEmbeddings], max_tokens: int | None = None
    ) -> PrefillJob:
        """Tokenize `text` as the continuation of `kv_cache`. `max_tokens` counts the cached tokens too."""
        frontend = self._frontend
        expanded_text = frontend.expand_image_tokens(text, image_embeddings)
        token_ids = np.array(self.chat_tokenizer.encode(expanded_text), np.int64)
        token_ids[token_ids == self._image_token_id] = IMAGE_TOKEN_ID

        cache_length = get_cache_length(kv_cache)
        if max_tokens:
            token_ids = _truncate_tokens(token_ids, cache_length, max_tokens)
        check_context_length(cache_length + len(token_ids), self.context_length)

        with self.engine.use_device():
            flat_embeddings = []
            for embeddings in image_embeddings:
                flat_embeddings += frontend.flatten_embeddings(embeddings)
            position_ids = frontend.compute_position_ids(token_ids, image_embeddings)
        return PrefillJob(kv_cache, token_ids, flat_embeddings, position_ids)

    def _set_targets(self, job: PrefillJob, plan: _PromptPlan) -> None:
        """Request one row of log-probabilities for each scored token, and a last row for the labels."""
        span_positions = self.chat_tokenizer.find_span_positions(plan.rendered_prompt) + len(job.token_ids)
        label_ids: Sequence[int]
        if plan.prompt.top_token_count:
            label_ids = range(self._frontend.vocabulary_size)
        else:
            label_ids = self.chat_tokenizer.get_label_ids(plan.prompt.labels)

        # The logits at a position predict the next token.
        job.output_positions = np.append(span_positions - 1, len(job.token_ids) - 1)
        job.target_ids = np.zeros((len(job.output_positions), max(1, len(label_ids))), np.int64)
        job.target_ids[:-1, 0] = job.token_ids[span_positions]
        job.target_ids[-1, : len(label_ids)] = label_ids

    def _run_suffix_jobs(self, plans: list[_PromptPlan], jobs: list[PrefillJob]) -> list[LogprobOutput]:
        prompts = [plan.prompt for plan in plans]
        # Counted first, because chunked prefill extends a job's KV cache.
        token_counts = [job.cache_length + len(job.token_ids) for job in jobs]
        for uses_adapter in (False, True):
            matching_jobs = [
                job for job, prompt in zip(jobs, prompts, strict=True) if prompt.uses_adapter == uses_adapter
            ]
            self._batcher.run_jobs(matching_jobs, "Scoring", uses_adapter)

        with self.engine.use_device():
            return list(map(self._build_output, prompts, jobs, token_counts, strict=True))

    def _build_output(self, prompt: Prompt, job: PrefillJob, token_count: int) -> LogprobOutput:
        logprobs = self.engine.to_host(self.engine.xp.concat(job.logprobs))
        if prompt.top_token_count:
            top_logprobs, top_tokens = self.chat_tokenizer.select_top_tokens(logprobs[-1], prompt.top_token_count)
            return LogprobOutput(top_logprobs, token_count, top_tokens=top_tokens)

        span_logprobs = logprobs[:-1, 0]
        if prompt.uses_adapter and self._adapter:
            logits = self._adapter.compute_decision_logits(self.engine.to_host(job.hidden_state), len(prompt.labels))
            return LogprobOutput.from_decision_logits(logits, token_count, span_logprobs)

        label_ids = self.chat_tokenizer.get_label_ids(prompt.labels)
        return LogprobOutput(logprobs[-1, : len(label_ids)], token_count, span_logprobs, label_ids)

    def _build_embeddings_key(self, image: LazyImage) -> VlmImageKey:
        return VlmImageKey(hash_values(self._frontend.cache_namespace, image.digest))

    def _read_cache(self, key: ArrayKey[Array]) -> tuple[Array, ...] | None:
        with self.engine.use_device():
            return self._store.arrays.get(key, self.engine.from_host)

    def _write_cache(
        self, key: ArrayKey[Array], arrays: tuple[Array, ...], owners: list[str], *, should_persist: bool = True
    ) -> None:
        with self.engine.use_device():
            self._store.arrays.put([ArrayEntry(key, arrays, owners)], self.engine.to_host if should_persist else None)


def get_device_capabilities(device: str) -> Capabilities:
    """Return the capabilities of a `BatchedBackend` on `device`."""
    # One request saturates a CPU: three concurrent ones finished only 4% sooner.
    return Capabilities(shares_batches=device.startswith("cuda"))


def _list_prefix_owners(plan: _PromptPlan) -> list[str]:
    """Return the digests by which `forget` finds a cached prefix: those of its images, or else of its texts."""
    if plan.prefix_images:
        return [image.owner for image in plan.prefix_images]
    return [hash_values(part.value) for part in plan.prompt.prefix if isinstance(part, UserText)]


def _truncate_tokens(token_ids: np.ndarray, cache_length: int, max_tokens: int) -> np.ndarray:
    """Truncate a sequence to `max_tokens`, including the cached ones, plus the template's closing tokens.

    Raises:
        ContextError: The cached tokens alone reach `max_tokens`, or truncation would touch an image.
    """
    token_count = cache_length + len(token_ids)
    if token_count <= max_tokens + _CLOSING_TOKEN_COUNT:
        return token_ids

    retained_count = max_tokens - cache_length
    if retained_count <= 0 or (token_ids[retained_count - 1 : -_CLOSING_TOKEN_COUNT] < 0).any():
        check_context_length(token_count, max_tokens)
    return np.concatenate([token_ids[:retained_count], token_ids[-_CLOSING_TOKEN_COUNT:]])
