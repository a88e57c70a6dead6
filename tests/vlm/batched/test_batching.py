"""Batch planning, and the prefill loop."""

from itertools import chain

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sightrank.vlm.batched.batching import Batcher, PrefillJob, plan_batches
from sightrank.vlm.batched.engine import IMAGE_TOKEN_ID
from sightrank.vlm.smolvlm.torch_engine import TorchEngine

MAX_BATCH_TOKENS = 100


@st.composite
def sequence_lengths(draw):
    """Two parallel lists: the sequences' KV cache lengths, and their chunk lengths."""
    length_pairs = st.tuples(st.sampled_from([0, 32, 320]), st.integers(1, MAX_BATCH_TOKENS))
    sequences = draw(st.lists(length_pairs, max_size=60))
    return [cache_length for cache_length, _ in sequences], [chunk_length for _, chunk_length in sequences]


@given(sequence_lengths())
def test_plan_batches_includes_each_sequence_once(lengths):
    cache_lengths, chunk_lengths = lengths

    batches = plan_batches(cache_lengths, chunk_lengths, MAX_BATCH_TOKENS)

    assert sorted(chain.from_iterable(batches)) == list(range(len(chunk_lengths)))


@given(sequence_lengths())
def test_plan_batches_separates_cache_lengths(lengths):
    cache_lengths, chunk_lengths = lengths

    batches = plan_batches(cache_lengths, chunk_lengths, MAX_BATCH_TOKENS)

    for batch in batches:
        assert len({cache_lengths[index] for index in batch}) == 1


@given(sequence_lengths())
def test_plan_batches_respects_token_budget(lengths):
    cache_lengths, chunk_lengths = lengths

    batches = plan_batches(cache_lengths, chunk_lengths, MAX_BATCH_TOKENS)

    for batch in batches:
        assert len(batch) * max(chunk_lengths[index] for index in batch) <= MAX_BATCH_TOKENS


def build_suffix_job(kv_cache, token_count):
    token_ids = np.arange(token_count)
    position_ids = np.arange(token_count)[None]
    return PrefillJob(
        kv_cache, token_ids, [], position_ids, output_positions=np.array([1]), target_ids=np.array([[3, 4]])
    )


def test_prefill_never_synchronizes_with_device(tiny_processor_model_pair):
    """A meta tensor has no data, so any read on the host raises. On a GPU, such a read would synchronize."""
    processor, model = tiny_processor_model_pair
    engine = TorchEngine(processor, model.to("meta", torch.bfloat16))
    batcher = Batcher(engine)
    image_embeddings = engine.run_vision_encoder(np.zeros((2, 64, 64, 3), np.uint8)).reshape(-1, 64)
    token_ids = np.array([5] + [IMAGE_TOKEN_ID] * len(image_embeddings))
    position_ids = np.arange(len(token_ids))[None]
    prefix_job = PrefillJob(engine.empty_kv_cache, token_ids, [image_embeddings], position_ids, extends_kv_cache=True)

    batcher.run_jobs([prefix_job], "test")
    suffix_jobs = [build_suffix_job(prefix_job.kv_cache, token_count) for token_count in (4, 6)]
    batcher.run_jobs(suffix_jobs, "test")

    for job in suffix_jobs:
        assert job.logprobs[0].device.type == "meta"
        assert job.logprobs[0].dtype == torch.float32
