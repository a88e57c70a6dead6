"""Prefills token sequences in batches."""

import logging
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sightrank._util.forks import PerProcess
from sightrank._util.progress import report_progress
from sightrank._util.scheduling import yield_to_scheduler
from sightrank.errors import ModelError
from sightrank.vlm.batched.engine import Array, DecoderBatch, Engine, KvCache, get_cache_length, is_out_of_memory

logger = logging.getLogger(__name__)

_MIN_BATCH_TOKENS = 64  # an out-of-memory error halves the token budget down to this
# Bounds a batch's KV caches, of which the engine holds several copies. 17 pages fit.
_MAX_CACHED_TOKENS_PER_BATCH_TOKEN = 4
# A sequence joins a batch only if its length plus the slack reaches this fraction of the longest, to limit padding.
_MIN_LENGTH_RATIO = 0.9
_LENGTH_SLACK_TOKENS = 16
_MAX_LM_HEAD_ROWS = 128  # each row takes 0.6 MB of logits


@dataclass
class PrefillJob:
    """A token sequence that continues a KV cache. `Batcher.run_jobs` updates it in place.

    Attributes:
        token_ids: Each `IMAGE_TOKEN_ID` among them takes the next row of `image_embeddings`.
        position_ids: As `Frontend.compute_position_ids` returns them.
        extends_kv_cache: Whether `kv_cache` must cover `token_ids` once the job is finished.
        output_positions: The ascending positions at which log-probabilities are computed.
        target_ids: For each output position, the token ids whose log-probabilities are computed.
        logprobs: The results for `target_ids`, in one array for each chunk.
        hidden_state: The hidden state at the last output position so far.
    """

    kv_cache: KvCache
    token_ids: np.ndarray
    image_embeddings: list[Array]
    position_ids: np.ndarray
    extends_kv_cache: bool = False
    output_positions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    target_ids: np.ndarray = field(default_factory=lambda: np.empty((0, 1), np.int64))
    logprobs: list[Array] = field(default_factory=list)
    hidden_state: Array = None
    prefilled_token_count: int = 0

    @property
    def cache_length(self) -> int:
        """The number of tokens in `kv_cache`."""
        return get_cache_length(self.kv_cache)

    @property
    def remaining_token_count(self) -> int:
        """The number of tokens that are not prefilled yet."""
        return len(self.token_ids) - self.prefilled_token_count


def plan_batches(cache_lengths: Sequence[int], chunk_lengths: Sequence[int], max_batch_tokens: int) -> list[list[int]]:
    """Group sequences into batches of equal cache lengths, similar chunk lengths and bounded size.

    Args:
        cache_lengths: The padded length of each sequence's KV cache.
        chunk_lengths: The number of new tokens in each sequence.
        max_batch_tokens: The budget for a batch's new tokens, including padding.

    Returns:
        The indices of each batch's sequences, longest first.
    """

    def can_join_batch(index: int, batch: list[int]) -> bool:
        row_count = len(batch) + 1
        max_length = chunk_lengths[batch[0]]
        return (
            row_count * max_length <= max_batch_tokens
            and row_count * cache_lengths[index] <= _MAX_CACHED_TOKENS_PER_BATCH_TOKEN * max_batch_tokens
            and chunk_lengths[index] + _LENGTH_SLACK_TOKENS >= _MIN_LENGTH_RATIO * max_length
        )

    batches_by_cache_length: dict[int, list[list[int]]] = defaultdict(list)
    for index in sorted(range(len(chunk_lengths)), key=lambda index: -chunk_lengths[index]):
        batches = batches_by_cache_length[cache_lengths[index]]
        if batches and can_join_batch(index, batches[-1]):
            batches[-1].append(index)
        else:
            batches.append([index])

    all_batches = []
    for batches in batches_by_cache_length.values():
        all_batches += batches
    return all_batches


@dataclass(frozen=True, eq=False)
class _Submission:
    """The jobs of one call of `Batcher.run_jobs`."""

    jobs: Sequence[PrefillJob]
    uses_adapter: bool


class Batcher:
    """The scheduler of an engine's prefill steps. With `shares_batches`, concurrent calls fill the same batches."""

    def __init__(self, engine: Engine, *, shares_batches: bool = False) -> None:
        self._engine = engine
        self._shares_batches = shares_batches
        self._lock = PerProcess(threading.Lock)
        self._submissions = PerProcess(list[_Submission])

    def run_jobs(self, jobs: Sequence[PrefillJob], progress_label: str, uses_adapter: bool = False) -> None:
        """Prefill `jobs`, and store the results in them.

        A long job runs in chunks (chunked prefill), which bounds memory and skips the masked half of attention.

        Raises:
            ModelError: The engine failed, or ran out of memory even at the minimum batch size.
        """
        total_token_count = sum(len(job.token_ids) for job in jobs)
        max_batch_tokens = self._engine.max_batch_tokens
        submission = _Submission(jobs, uses_adapter)
        self._submissions().append(submission)
        try:
            while (prefilled_token_count := sum(job.prefilled_token_count for job in jobs)) < total_token_count:
                report_progress(progress_label, prefilled_token_count, total_token_count)
                yield_to_scheduler()
                try:
                    with self._lock(), self._engine.use_device():
                        self._run_next_batch(submission, max_batch_tokens)
                except ModelError as error:
                    if max_batch_tokens <= _MIN_BATCH_TOKENS or not is_out_of_memory(error):
                        raise
                    max_batch_tokens //= 2
                    logger.debug("Out of memory in prefill: retrying with max_batch_tokens=%d", max_batch_tokens)
        finally:
            self._submissions().remove(submission)

        # The engine keeps a reduced budget only once the jobs have succeeded with it.
        self._engine.max_batch_tokens = min(max_batch_tokens, self._engine.max_batch_tokens)
        report_progress(progress_label, total_token_count, total_token_count)

    def _run_next_batch(self, submission: _Submission, max_batch_tokens: int) -> None:
        """Run the first batch that contains a job of `submission`, unless other threads have finished them all."""
        uses_adapter = submission.uses_adapter
        caller_jobs = [job for job in submission.jobs if job.remaining_token_count]
        jobs = caller_jobs + self._list_shareable_jobs(submission)
        cache_lengths = [self._engine.get_padded_length(job.cache_length, uses_adapter) for job in jobs]
        chunk_lengths = [min(job.remaining_token_count, max_batch_tokens) for job in jobs]

        for indices in plan_batches(cache_lengths, chunk_lengths, max_batch_tokens):
            if min(indices) < len(caller_jobs):
                batch_jobs = [jobs[index] for index in indices]
                batch_lengths = [chunk_lengths[index] for index in indices]
                _run_batch(self._engine, batch_jobs, batch_lengths, uses_adapter)
                return

    def _list_shareable_jobs(self, submission: _Submission) -> list[PrefillJob]:
        """Return the pending jobs of other threads that may join a batch of `submission`."""
        if not self._shares_batches:
            return []

        jobs = []
        for other_submission in self._submissions().copy():
            if other_submission is submission or other_submission.uses_adapter != submission.uses_adapter:
                continue
            # Jobs that extend their KV cache are prefixes, which are long enough to fill a batch by themselves.
            jobs += [job for job in other_submission.jobs if job.remaining_token_count and not job.extends_kv_cache]
        return jobs


def _run_batch(engine: Engine, jobs: list[PrefillJob], chunk_lengths: list[int], uses_adapter: bool) -> None:
    """Prefill the next chunk of each job. No job changes until the device has finished, so a batch can be retried."""
    chunks = []
    output_masks = []
    for job, chunk_length in zip(jobs, chunk_lengths, strict=True):
        chunk = slice(job.prefilled_token_count, job.prefilled_token_count + chunk_length)
        chunks.append(chunk)
        output_masks.append((job.output_positions >= chunk.start) & (job.output_positions < chunk.stop))

    batch = _collate_chunks(jobs, chunks, output_masks)
    logger.debug("Prefill batch: %d rows of %d tokens", *batch.token_ids.shape)
    kv_caches, hidden_states = engine.run_decoder(batch, uses_adapter)
    if len(batch.output_indices):
        target_ids = [job.target_ids[mask] for job, mask in zip(jobs, output_masks, strict=True)]
        logprobs = _compute_target_logprobs(engine, hidden_states, target_ids)
        _store_outputs(jobs, target_ids, logprobs, hidden_states)

    for job, kv_cache, chunk_length in zip(jobs, kv_caches, chunk_lengths, strict=True):
        job.kv_cache = kv_cache
        job.prefilled_token_count += chunk_length  # last, because the thread that submitted the job polls it


def _collate_chunks(jobs: list[PrefillJob], chunks: list[slice], output_masks: list[np.ndarray]) -> DecoderBatch:
    """Pad one chunk of each job into a batch. `output_masks` selects the output positions inside each chunk."""
    lengths = [chunk.stop - chunk.start for chunk in chunks]
    padded_length = max(lengths)
    # Padding is on the right, where causal attention hides it from every other token.
    token_ids = np.zeros((len(jobs), padded_length), np.int64)
    position_ids = np.full((len(jobs[0].position_ids), len(jobs), padded_length), -1, np.int64)
    image_embeddings = []
    embedding_row_count = 0
    output_indices = []
    extends_kv_cache = []

    for row, (job, chunk) in enumerate(zip(jobs, chunks, strict=True)):
        is_image_token = job.token_ids < 0
        embedding_ids = -embedding_row_count - np.cumsum(is_image_token)
        token_ids[row, : lengths[row]] = np.where(is_image_token, embedding_ids, job.token_ids)[chunk]
        image_embeddings += job.image_embeddings
        embedding_row_count += sum(len(embeddings) for embeddings in job.image_embeddings)

        first_position = job.position_ids[:, : chunk.start].max(initial=-1) + 1
        position_ids[:, row, : lengths[row]] = job.position_ids[:, chunk] - first_position

        output_indices.append(job.output_positions[output_masks[row]] - chunk.start + row * padded_length)
        extends_kv_cache.append(job.extends_kv_cache or chunk.stop < len(job.token_ids))

    return DecoderBatch(
        token_ids=token_ids,
        image_embeddings=image_embeddings,
        position_ids=position_ids,
        lengths=lengths,
        kv_caches=[job.kv_cache for job in jobs],
        extends_kv_cache=extends_kv_cache,
        output_indices=np.concatenate(output_indices),
    )


def _compute_target_logprobs(engine: Engine, hidden_states: Array, target_ids: list[np.ndarray]) -> Array:
    """Run the LM head. The result has one row for each hidden state, padded to the widest of `target_ids`."""
    column_count = max(job_targets.shape[1] for job_targets in target_ids)
    padded_targets = []
    for job_targets in target_ids:
        padded_targets.append(np.pad(job_targets, ((0, 0), (0, column_count - job_targets.shape[1]))))
    all_targets = np.concatenate(padded_targets)

    logprobs = []
    for start in range(0, len(all_targets), _MAX_LM_HEAD_ROWS):
        rows = slice(start, start + _MAX_LM_HEAD_ROWS)
        logprobs.append(engine.run_lm_head(hidden_states[rows], all_targets[rows]))
    return engine.xp.concat(logprobs)


def _store_outputs(jobs: list[PrefillJob], target_ids: list[np.ndarray], logprobs: Array, hidden_states: Array) -> None:
    start = 0
    for job, job_targets in zip(jobs, target_ids, strict=True):
        row_count, column_count = job_targets.shape
        stop = start + row_count
        job.logprobs.append(logprobs[start:stop, :column_count])
        if row_count:
            job.hidden_state = hidden_states[stop - 1]
        start = stop
