"""Each engine of the batched backend, compared with the transformers backend."""

import logging
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import tiny_qwen
import torch
import transformers
from PIL import Image
from samples import build_noise_image

from sightrank import ModelError, Reranker
from sightrank.documents.inputs import parse_content
from sightrank.readouts.base import YES_NO_LABELS
from sightrank.vlm.base import SMOLVLM_FAMILIES, Prompt, UserText
from sightrank.vlm.batched.backend import BatchedBackend
from sightrank.vlm.processors import load_processor
from sightrank.vlm.smolvlm.transformers_backend import TiledTransformersBackend
from sightrank.vlm.transformers_backend import TransformersBackend

# Tolerances, in log-probability.
FLOAT32_TOLERANCE = 2e-4
LOW_PRECISION_TOLERANCE = 0.25
DISK_CACHE_TOLERANCE = 1e-6

MAX_SIDE_PIXELS = 128


def build_image(seed, size=(96, 64)):
    return parse_content(build_noise_image(seed, size), "test").images[0]


def build_prompts():
    suffix = (": ", UserText("a red bicycle", is_scored=True), "\nYes or no.")
    return [
        Prompt((build_image(0), "Question"), suffix, YES_NO_LABELS),
        Prompt((build_image(1, (130, 130)), "Question"), suffix, YES_NO_LABELS),
        Prompt((build_image(1, (130, 130)), "Question"), (": ", UserText("blue", is_scored=True), "\n"), YES_NO_LABELS),
        Prompt((build_image(2, (40, 200)), build_image(3), UserText("some text"), "\nQuestion"), suffix, YES_NO_LABELS),
        Prompt((UserText("only text " * 20), "\nQuestion"), suffix, YES_NO_LABELS),
        Prompt(
            (build_image(0),), (build_image(4, (128, 64)), "\nSame?"), YES_NO_LABELS
        ),  # an image after a cached prefix
        Prompt((), ("Candidate A:", build_image(0), "\nCandidate B:", build_image(5), UserText("x")), ("A", "B")),
    ]


def open_reranker(model_directory, dtype="float32", cache_directory=None):
    return Reranker(
        model_directory,
        readout="pointwise",
        dtype=dtype,
        detail=MAX_SIDE_PIXELS,
        encoders="none",
        cache_dir=cache_directory,
    )


def open_backend(model_directory, dtype="float32", cache_directory=None):
    return open_reranker(model_directory, dtype, cache_directory).components.ranker.backend


def compute_reference_outputs(model_directory):
    """Run the prompts on the transformers backend, with a separate float32 copy of the model."""
    info = open_backend(model_directory).info
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_directory, dtype="float32").to(info.device)
    backend_class = TiledTransformersBackend if info.family in SMOLVLM_FAMILIES else TransformersBackend
    backend = backend_class(load_processor(model_directory), model, info, MAX_SIDE_PIXELS)
    return backend.compute_logprobs(build_prompts())


def assert_outputs_match(outputs, expected_outputs, tolerance=FLOAT32_TOLERANCE):
    for output, expected_output in zip(outputs, expected_outputs, strict=True):
        assert output.token_count == expected_output.token_count
        np.testing.assert_allclose(output.label_logprobs, expected_output.label_logprobs, atol=tolerance)
        np.testing.assert_allclose(output.span_logprobs, expected_output.span_logprobs, atol=tolerance)


def inject_out_of_memory(method, should_fail):
    """Wrap `method`, so that it raises CUDA's out-of-memory error when `should_fail(first_argument)` is true."""

    def call_method(first_argument, *other_arguments):
        if should_fail(first_argument):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return method(first_argument, *other_arguments)

    return call_method


@pytest.fixture(scope="module", params=["smolvlm", "smolvlm2", "qwen2_vl", "qwen3_vl", "qwen3_5"])
def model_directory(request, tmp_path_factory):
    if request.param == "smolvlm":
        return request.getfixturevalue("tiny_model_directory")
    directory = tmp_path_factory.mktemp(request.param)
    if request.param == "smolvlm2":
        return tiny.save_smolvlm2(directory)
    return tiny_qwen.save_qwen(directory, request.param)


@pytest.fixture(scope="module")
def expected_outputs(model_directory):
    return compute_reference_outputs(model_directory)


@pytest.fixture
def backend(model_directory):
    return open_backend(model_directory)


class TestFloat32:
    @pytest.fixture(scope="class")
    @classmethod
    def disk_cache_directory(cls, model_directory, tmp_path_factory):
        return tmp_path_factory.mktemp("disk-cache")

    @pytest.fixture(scope="class")
    @classmethod
    def shared_backend(cls, model_directory, disk_cache_directory):
        return open_backend(model_directory, cache_directory=disk_cache_directory)

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def cold_outputs(cls, shared_backend):
        """The outputs of the first call, which fills the caches in memory and on disk."""
        return shared_backend.compute_logprobs(build_prompts())

    def test_family_runs_on_batched_backend(self, shared_backend):
        assert isinstance(shared_backend, BatchedBackend)

    def test_image_changes_reference_output_beyond_tolerance(self, expected_outputs):
        difference = np.abs(expected_outputs[0].span_logprobs - expected_outputs[1].span_logprobs).max()

        assert difference > 50 * FLOAT32_TOLERANCE

    def test_cold_batch_matches_reference(self, cold_outputs, expected_outputs):
        assert_outputs_match(cold_outputs, expected_outputs)

    def test_single_prompts_from_memory_cache_match_reference(self, shared_backend, expected_outputs):
        outputs = [shared_backend.compute_logprobs([prompt])[0] for prompt in build_prompts()]

        assert_outputs_match(outputs, expected_outputs)

    def test_batch_from_disk_cache_matches_reference(self, model_directory, disk_cache_directory, expected_outputs):
        reopened_backend = open_backend(model_directory, cache_directory=disk_cache_directory)

        outputs = reopened_backend.compute_logprobs(build_prompts())

        assert_outputs_match(outputs, expected_outputs)


class TestLowPrecision:
    @pytest.fixture(scope="class", params=["int8", "bfloat16"])
    @classmethod
    def dtype(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def disk_cache_directory(cls, dtype, tmp_path_factory):
        return tmp_path_factory.mktemp(dtype)

    @pytest.fixture(scope="class")
    @classmethod
    def shared_backend(cls, tiny_model_directory, dtype, disk_cache_directory):
        return open_backend(tiny_model_directory, dtype, disk_cache_directory)

    @pytest.fixture(scope="class")
    @classmethod
    def cold_outputs(cls, shared_backend):
        return shared_backend.compute_logprobs(build_prompts())

    def test_backend_reports_dtype(self, shared_backend, dtype):
        assert shared_backend.info.dtype == dtype

    def test_outputs_stay_near_float32(self, tiny_model_directory, cold_outputs):
        float32_outputs = compute_reference_outputs(tiny_model_directory)

        assert_outputs_match(cold_outputs, float32_outputs, LOW_PRECISION_TOLERANCE)

    def test_disk_cache_reproduces_outputs(self, tiny_model_directory, dtype, disk_cache_directory, cold_outputs):
        reopened_backend = open_backend(tiny_model_directory, dtype, disk_cache_directory)

        outputs = reopened_backend.compute_logprobs(build_prompts())

        assert_outputs_match(outputs, cold_outputs, DISK_CACHE_TOLERANCE)


def test_prepared_images_are_not_decoded_again(model_directory, monkeypatch):
    reranker = open_reranker(model_directory)
    images = [build_image(0), build_image(1)]
    reranker.prepare(images)
    for image in images:
        monkeypatch.setattr(image, "load", None)

    scores = reranker.rank("red", images).scores

    assert all(0 < score < 1 for score in scores)


def test_chunked_prefill_matches_reference(backend, expected_outputs):
    backend.engine.max_batch_tokens = 23
    backend.engine.max_group_size = 3

    outputs = backend.compute_logprobs(build_prompts())

    assert_outputs_match(outputs, expected_outputs)


class TestOutOfMemory:
    INITIAL_VISION_BATCH_COST = 2048

    @pytest.fixture(scope="class")
    @classmethod
    def constrained_backend(cls, model_directory):
        backend = open_backend(model_directory)
        engine = backend.engine
        frontend = backend._frontend
        engine.max_vision_batch_cost = cls.INITIAL_VISION_BATCH_COST

        engine.run_decoder = inject_out_of_memory(engine.run_decoder, lambda batch: batch.token_ids.size > 128)
        frontend.encode_images = inject_out_of_memory(frontend.encode_images, lambda images: len(images) > 1)
        # The LM head fails once, after the decoder has finished its part of the batch.
        lm_head_failures = iter([True])
        engine.run_lm_head = inject_out_of_memory(engine.run_lm_head, lambda _: next(lm_head_failures, False))
        return backend

    @pytest.fixture(scope="class")
    @classmethod
    def retried_outputs(cls, constrained_backend):
        return constrained_backend.compute_logprobs(build_prompts())

    def test_retried_batches_match_reference(self, retried_outputs, expected_outputs):
        assert_outputs_match(retried_outputs, expected_outputs)

    @pytest.mark.usefixtures("retried_outputs")
    def test_engine_keeps_halved_token_budget(self, constrained_backend):
        assert constrained_backend.engine.max_batch_tokens == 64

    @pytest.mark.usefixtures("retried_outputs")
    def test_engine_keeps_reduced_vision_budget(self, constrained_backend):
        assert constrained_backend.engine.max_vision_batch_cost < self.INITIAL_VISION_BATCH_COST

    def test_persistent_failure_raises_without_reducing_token_budget(self, backend):
        backend.engine.run_decoder = inject_out_of_memory(backend.engine.run_decoder, lambda _: True)
        backend.engine.max_batch_tokens = 1024

        with pytest.raises(ModelError, match="out of memory"):
            backend.compute_logprobs([Prompt((), ("Yes or no.",), YES_NO_LABELS)])

        assert backend.engine.max_batch_tokens == 1024


class TestCheck:
    @pytest.fixture(scope="class")
    @classmethod
    def checked_reranker(cls, model_directory):
        return open_reranker(model_directory)

    @pytest.fixture(scope="class")
    @classmethod
    def comparison(cls, checked_reranker):
        return checked_reranker.check().paths

    def test_check_reports_matching_backends(self, comparison):
        assert comparison.agrees
        assert comparison.difference < 1e-3

    def test_check_times_both_backends(self, comparison):
        assert comparison.reference_seconds > 0
        assert comparison.cold_seconds > 0

    def test_check_detects_misordered_image_embeddings(self, checked_reranker, monkeypatch):
        engine = checked_reranker.components.ranker.backend.engine
        run_decoder = engine.run_decoder

        def run_with_reversed_embeddings(batch, uses_adapter):
            reversed_embeddings = [embeddings.flip(0) for embeddings in reversed(batch.image_embeddings)]
            return run_decoder(replace(batch, image_embeddings=reversed_embeddings), uses_adapter)

        monkeypatch.setattr(engine, "run_decoder", run_with_reversed_embeddings)

        assert not checked_reranker.check().paths.agrees


def test_debug_log_reports_only_counts(tiny_model_directory, caplog):
    backend = open_backend(tiny_model_directory)
    image = build_image(0)
    backend.prepare([Prompt((image,), ())])
    prompts = [Prompt((image,), ("A",), YES_NO_LABELS), Prompt((image, build_image(1)), ("A",), YES_NO_LABELS)]
    caplog.clear()

    with caplog.at_level(logging.DEBUG, "sightrank.vlm.batched"):
        backend.compute_logprobs(prompts)

    assert caplog.messages[:3] == [
        "Prefix cache: 1 hits, 1 misses",
        "Image embedding cache: 1 hits, 1 misses",
        "Vision encoder batch: 1 images",
    ]
    assert {message.partition(":")[0] for message in caplog.messages[3:]} == {"Prefill batch"}


def test_repeated_and_blank_tiles_are_encoded_once(tiny_model_directory, monkeypatch):
    backend = open_backend(tiny_model_directory)
    pages = [Image.new("RGB", (128, 128), "white") for _ in range(2)]
    for seed, page in enumerate(pages):
        page.paste(build_noise_image(seed, (32, 32)))
    prompts = [Prompt((parse_content(page, "page").images[0],), ("Yes or no.",), YES_NO_LABELS) for page in pages]
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_model_directory, dtype="float32")
    reference = TiledTransformersBackend(
        load_processor(tiny_model_directory), model.to(backend.info.device), backend.info, MAX_SIDE_PIXELS
    )
    run_vision_encoder = Mock(wraps=backend.engine.run_vision_encoder)
    monkeypatch.setattr(backend.engine, "run_vision_encoder", run_vision_encoder)

    outputs = backend.compute_logprobs(prompts)

    # Each page has one marked tile and its overview. The other six tiles are white.
    assert sum(len(call.args[0]) for call in run_vision_encoder.call_args_list) == 5
    assert_outputs_match(outputs, reference.compute_logprobs(prompts))


def test_prompt_without_prefix_takes_one_decoder_call_and_caches_nothing(tiny_model_directory, monkeypatch):
    backend = open_backend(tiny_model_directory)
    prompt = Prompt((UserText("only text"), "\nQuestion"), (": ", UserText("red", is_scored=True), "\n"), YES_NO_LABELS)
    expected_outputs = backend.compute_logprobs([prompt])
    run_decoder = Mock(wraps=backend.engine.run_decoder)
    monkeypatch.setattr(backend.engine, "run_decoder", run_decoder)
    monkeypatch.setattr(backend, "_write_cache", lambda *_, **__: pytest.fail("An entry was cached."))

    outputs = backend.compute_logprobs([Prompt((), prompt.prefix + prompt.suffix, YES_NO_LABELS)])

    assert run_decoder.call_count == 1
    assert_outputs_match(outputs, expected_outputs)
