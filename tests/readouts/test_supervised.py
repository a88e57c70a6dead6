"""Each supervised model against an independent implementation of its published inference code."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import tiny_qwen
import torch
import transformers
from samples import build_noise_image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from sightrank import ContextError, InputError, MultimodalInput, Reranker
from sightrank.storage.tiers import Tier
from sightrank.vlm.processors import load_processor

QUERY = "a red bicycle?"
IMAGES = [
    build_noise_image(0, (300, 420)),
    build_noise_image(1, (40, 30)),
    build_noise_image(2, (500, 90)),
    build_noise_image(3, (310, 400)),
]
TEXT = "(one)\n\n  two"
QWEN_MAX_TOKENS = 10_240
QWEN_CLOSING_TOKENS = 5
LOGIT_TOLERANCE = 2e-4


def build_message(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    return {"role": role, "content": content}


def encode_messages(processor, messages, images, **processor_options):
    text = processor.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
    return processor(text=[text], images=images or None, return_tensors="pt", **processor_options)


def list_parts(value):
    return [*value.images, value.text] if isinstance(value, MultimodalInput) else [value]


def encode_qwen3_vl_pair(processor, query, candidate):
    system_message = build_message(
        "system",
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".',
    )
    instruction = "<Instruct>: Given a search query, retrieve relevant candidates that answer the query."
    parts = [instruction, "<Query>:", *list_parts(query), "\n<Document>:", *list_parts(candidate)]
    images = [part for part in parts if not isinstance(part, str)]
    resized_images = [image.resize(smart_resize(*image.size, 32, 4 * 1024, 1800 * 1024)) for image in images]
    inputs = encode_messages(
        processor, [system_message, build_message("user", *parts)], resized_images, do_resize=False
    )

    token_ids = inputs.input_ids
    if token_ids.shape[1] > QWEN_MAX_TOKENS + QWEN_CLOSING_TOKENS:
        return {"input_ids": torch.cat([token_ids[:, :QWEN_MAX_TOKENS], token_ids[:, -QWEN_CLOSING_TOKENS:]], 1)}
    return inputs


def encode_lighton_pair(processor, query, candidate):
    system_message = build_message("system", "Judge whether the document is relevant to the query. Answer Yes or No.")
    if isinstance(candidate, str):
        text = f"Given a query, determine if the document is relevant. The query is: {query}\n\nDocument: {candidate}"
        return encode_messages(processor, [system_message, build_message("user", text)], [])
    text = f"Given a query, determine if the document image is relevant. The query is: {query}"
    return encode_messages(processor, [system_message, build_message("user", candidate, text)], [candidate])


def encode_monoqwen_pair(processor, query, candidate):
    task = "Assert the relevance of the previous image document to the following query, answer True or False. "
    user_message = build_message("user", candidate, f"{task}The query is: {query}")
    return encode_messages(processor, [user_message], [candidate])


PAIR_ENCODER_BY_FAMILY = {
    "qwen3_vl": encode_qwen3_vl_pair,
    "qwen3_5": encode_lighton_pair,
    "qwen2_vl": encode_monoqwen_pair,
}
LABELS_BY_FAMILY = {"qwen3_vl": ["yes", "no"], "qwen3_5": ["Yes", "No"], "qwen2_vl": ["True", "False"]}


@dataclass
class PairTrace:
    """What a model received for one query and candidate, and the log-odds that it returned."""

    token_ids: list = field(default_factory=list)
    image_grids: list = field(default_factory=list)
    logit: float | None = None


class ReferenceModel:
    """A tiny checkpoint, run on plain transformers."""

    def __init__(self, parent_directory, name):
        self.family = tiny_qwen.FAMILIES_BY_MODEL_NAME[name]
        self.directory = parent_directory / name
        if self.family == "qwen2_vl":  # MonoQwen2-VL is published as a LoRA
            base_directory = tiny_qwen.save_qwen(parent_directory / "base", self.family)
            self.model = tiny_qwen.save_lora(self.directory, base_directory)
        else:
            base_directory = tiny_qwen.save_qwen(self.directory, self.family)
            self.model = transformers.AutoModelForImageTextToText.from_pretrained(base_directory, dtype="float32")
        self.processor = load_processor(base_directory)

    def trace_pair(self, query, candidate):
        inputs = PAIR_ENCODER_BY_FAMILY[self.family](self.processor, query, candidate)
        label_ids = self.processor.tokenizer.convert_tokens_to_ids(LABELS_BY_FAMILY[self.family])
        with torch.inference_mode():
            yes_logit, no_logit = self.model(**inputs).logits[0, -1, label_ids]
        image_grids = inputs["image_grid_thw"].tolist() if "image_grid_thw" in inputs else []
        return PairTrace(inputs["input_ids"][0].tolist(), image_grids, float(yes_logit - no_logit))


@pytest.fixture(scope="module")
def reference_models(tmp_path_factory):
    parent_directory = tmp_path_factory.mktemp("supervised")
    return {name.split("-")[0]: ReferenceModel(parent_directory, name) for name in tiny_qwen.FAMILIES_BY_MODEL_NAME}


def get_logits(result):
    return [features.values["yes_no"] for features in result.features]


def trace_pair(reranker, query, candidate):
    """Rank one candidate without cached prefixes, and record the decoder's inputs."""
    backend = reranker.components.ranker.backend
    build_job = backend._build_job
    trace = PairTrace()

    def record_job(kv_cache, text, image_embeddings, *arguments):
        job = build_job(kv_cache, text, image_embeddings, *arguments)
        trace.token_ids += np.where(job.token_ids < 0, backend._image_token_id, job.token_ids).tolist()
        trace.image_grids += [embeddings[0][0].tolist() for embeddings in image_embeddings]
        return job

    reranker.components.store.memory_cache.clear_tier(Tier.PREFIXES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, build_job.__name__, record_job)
        (trace.logit,) = get_logits(reranker.rank(query, [candidate]))
    return trace


RANKING_CASES = {
    "qwen3-text-query": (
        "Qwen3",
        QUERY,
        [*IMAGES, TEXT, MultimodalInput("(both)", IMAGES[:2]), build_noise_image(4, (1240, 1754))],
    ),
    "qwen3-image-query": ("Qwen3", MultimodalInput("like this", IMAGES[2:3]), [IMAGES[0], TEXT]),
    "qwen3-overlong-text": ("Qwen3", QUERY, ["a b " * 6000 + "c"]),
    "lighton": ("LightOn", QUERY, [*IMAGES, TEXT, ("blue " * 40).strip()]),
    "monoqwen": ("MonoQwen2", QUERY, IMAGES),
}


@dataclass
class RankingScenario:
    list_result: object
    traces: list
    expected_traces: list

    @property
    def expected_logits(self):
        return [trace.logit for trace in self.expected_traces]


@pytest.fixture(scope="module", params=RANKING_CASES)
def ranking(reference_models, request):
    """One list, ranked at once, one candidate at a time, and by the reference."""
    name, query, candidates = RANKING_CASES[request.param]
    reference_model = reference_models[name]
    reranker = Reranker(reference_model.directory, dtype="float32")
    return RankingScenario(
        list_result=reranker.rank(query, candidates),
        traces=[trace_pair(reranker, query, candidate) for candidate in candidates],
        expected_traces=[reference_model.trace_pair(query, candidate) for candidate in candidates],
    )


def test_auto_selects_supervised_readout(ranking):
    assert ranking.list_result.readout == "supervised"


def test_list_logits_equal_reference(ranking):
    if len(ranking.expected_logits) > 1:  # otherwise any order would be within the tolerance
        assert np.ptp(ranking.expected_logits) > 0.05
    np.testing.assert_allclose(get_logits(ranking.list_result), ranking.expected_logits, atol=LOGIT_TOLERANCE)


def test_single_candidate_logits_equal_reference(ranking):
    assert [trace.logit for trace in ranking.traces] == pytest.approx(ranking.expected_logits, abs=LOGIT_TOLERANCE)


def test_token_ids_equal_reference(ranking):
    assert [trace.token_ids for trace in ranking.traces] == [trace.token_ids for trace in ranking.expected_traces]


def test_image_grids_equal_reference(ranking):
    assert [trace.image_grids for trace in ranking.traces] == [trace.image_grids for trace in ranking.expected_traces]


def test_only_overlong_prompt_adds_note(ranking):
    is_overlong = len(ranking.expected_traces[0].token_ids) > QWEN_MAX_TOKENS

    assert any("limit of 10,240" in note for note in ranking.list_result.notes) == is_overlong


@dataclass
class BatchingScenario:
    """The model calls for a first query on eight images, and for a second query on them."""

    is_query_first: bool
    prompt_tokens: int
    cold_batches: list
    cached_batches: list
    cold_vision_call_count: int
    cached_vision_call_count: int


@pytest.fixture(scope="module", params=["Qwen3", "LightOn", "MonoQwen2"])
def batching(reference_models, request):
    reranker = Reranker(reference_models[request.param].directory, dtype="float32")
    images = [build_noise_image(seed, (256, 256)) for seed in range(8)]
    backend = reranker.components.ranker.backend
    decode = backend.engine.run_decoder
    batches = []
    vision_calls = []

    def record_batch(batch, uses_adapter):
        batches.append(batch)
        return decode(batch, uses_adapter)

    backend.engine.max_vision_batch_cost = 2048
    backend.engine.run_decoder = record_batch
    backend._frontend._vision_encoder.register_forward_hook(lambda *_: vision_calls.append(None))

    result = reranker.rank(QUERY, images)
    cold_batch_count = len(batches)
    cold_vision_call_count = len(vision_calls)
    reranker.rank("another", images)
    return BatchingScenario(
        is_query_first=request.param == "Qwen3",
        prompt_tokens=result.prompt_tokens,
        cold_batches=batches[:cold_batch_count],
        cached_batches=batches[cold_batch_count:],
        cold_vision_call_count=cold_vision_call_count,
        cached_vision_call_count=len(vision_calls) - cold_vision_call_count,
    )


def test_candidates_share_forward_calls(batching):
    assert batching.cold_vision_call_count == 1
    assert len(batching.cold_batches) == 2


def test_no_token_is_prefilled_twice(batching):
    shared_token_count = 7 * batching.cold_batches[0].lengths[0] if batching.is_query_first else 0

    prefilled_token_count = sum(sum(batch.lengths) for batch in batching.cold_batches)

    assert prefilled_token_count == batching.prompt_tokens - shared_token_count


def test_query_first_prompts_share_kv_cache(batching):
    distinct_cache_count = len({id(kv_cache) for kv_cache in batching.cold_batches[-1].kv_caches})

    assert distinct_cache_count == (1 if batching.is_query_first else 8)


def test_second_query_reuses_candidate_computation(batching):
    assert batching.cached_vision_call_count == 0
    assert len(batching.cached_batches) == (2 if batching.is_query_first else 1)


@pytest.mark.parametrize(
    ("name", "candidate"),
    [("MonoQwen2", "text"), ("LightOn", MultimodalInput("text", IMAGES[:1]))],
    ids=["monoqwen-text", "lighton-image-with-text"],
)
def test_unsupported_modality_is_rejected(reference_models, name, candidate):
    with pytest.raises(InputError, match="takes a text query"):
        Reranker(reference_models[name].directory).rank(QUERY, [candidate])


def test_overlong_query_is_rejected_before_inference(reference_models):
    reranker = Reranker(reference_models["Qwen3"].directory)
    reranker.components.ranker.backend.engine.run_decoder = lambda *_: pytest.fail("The decoder was called.")

    with pytest.raises(ContextError, match="10,240"):  # truncation would remove the whole candidate
        reranker.rank("a b " * 5200, ["text"])
