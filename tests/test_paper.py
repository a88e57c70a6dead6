"""The paper's protocol, against plain transformers."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from drawings import draw_shape
from PIL import Image
from samples import build_noise_image, encode_image

from sightrank import (
    ContextError,
    ForwardVLMReranker,
    InputError,
    ModelError,
    MultimodalInput,
    RerankCandidate,
    RerankCase,
    UnreadableError,
    run_checkpoint_cases,
)
from sightrank.runtime.checkpoint import find_checkpoint
from sightrank.vlm.processors import load_processor

PROVENANCE = {"checkpoint_id": "tiny", "checkpoint_revision": "r1", "dataset": "drawn", "seed": 0}
CHOICE_PROMPT = (
    "User: Instruction: Find it.\nQuery:<image>a red one\nCandidates:\nCandidate A:<image>\nCandidate B:some text"
    "\nCandidate C:<image>both\nWhich candidate best matches the query, following the instruction? "
    "Answer with the letter of the best candidate only (A-C).<end_of_utterance>\nAssistant:"
)
YES_NO_PROMPT = (
    "User: Instruction: Given a search query, retrieve relevant candidates that answer the query.\nQuery:red\n"
    "Candidate:<image>\nDoes this candidate match the query, following the instruction? Answer only yes or no."
    "<end_of_utterance>\nAssistant:"
)


@pytest.fixture
def processor(tiny_model_directory):
    return load_processor(tiny_model_directory)


@pytest.fixture
def model(tiny_model_directory):
    return transformers.AutoModelForImageTextToText.from_pretrained(tiny_model_directory)


def compute_answer_logits(processor, model, prompt, images):
    """Return the next-token logits from plain transformers, with the images encoded as the paper does."""
    jpeg_images = [Image.open(io.BytesIO(encode_image(image, "JPEG", quality=90))) for image in images]
    with torch.inference_mode():
        output = model(**processor(text=prompt, images=jpeg_images, return_tensors="pt"))
    return output.logits[0, -1]


def get_label_ids(processor, labels):
    return processor.tokenizer.convert_tokens_to_ids([f"Ġ{label}" for label in labels])


@pytest.fixture
def choice_run(processor, model):
    """One ranking by a model that is partly in training mode, with the reference logits and its forward calls."""
    logits = compute_answer_logits(
        processor, model, CHOICE_PROMPT, [build_noise_image(9), build_noise_image(0), build_noise_image(1)]
    )
    calls = []

    def record_call(module, _, keywords, output):
        call = {
            "is_training": module.training,
            "use_cache": keywords["use_cache"],
            "is_inference_mode": torch.is_inference_mode_enabled(),
            "logit_positions": output.logits.shape[1],
        }
        calls.append(call)

    model.register_forward_hook(record_call, with_kwargs=True)
    model.train()
    model.model.vision_model.eval()
    result = ForwardVLMReranker(processor, model).rank(
        MultimodalInput(" a  red\none ", [build_noise_image(9)]),
        [
            RerankCandidate("secret", build_noise_image(0)),
            "some\t text",
            MultimodalInput("both", [build_noise_image(1)]),
            "tail",
        ],
        instruction="Find it.",
        depth=3,
    )
    return SimpleNamespace(result=result, calls=calls, logits=logits, label_ids=get_label_ids(processor, "ABC"))


def test_choice_takes_one_inference_pass(choice_run):
    expected_call = {"is_training": False, "use_cache": False, "is_inference_mode": True, "logit_positions": 1}

    assert choice_run.calls == [expected_call]
    assert choice_run.result.forward_passes == 1


def test_choice_restores_training_mode_of_each_module(choice_run, model):
    assert model.training
    assert not model.model.vision_model.training


def test_choice_logits_match_paper_prompt(choice_run):
    result = choice_run.result
    label_logits = choice_run.logits[choice_run.label_ids]
    label_mass = float(choice_run.logits.softmax(0)[choice_run.label_ids].sum())

    assert result.label_ids == choice_run.label_ids
    np.testing.assert_allclose(result.label_logits, label_logits, atol=1e-4)
    np.testing.assert_allclose(result.probabilities, label_logits.softmax(0), atol=1e-5)
    assert result.label_mass == pytest.approx(label_mass, rel=1e-3)


def test_choice_orders_candidates_within_depth_by_logit(choice_run):
    expected_order = choice_run.logits[choice_run.label_ids].argsort(descending=True).tolist()

    assert choice_run.result.ranked_indices == [*expected_order, 3]
    assert choice_run.result.scores[3] is None


def test_choice_reports_image_sizes(choice_run):
    assert [image["size"] for image in choice_run.result.images] == [[96, 64]] * 3


def test_yes_no_score_matches_paper_prompt(processor, model, make_reranker):
    image = build_noise_image(0, (128, 64))
    logits = compute_answer_logits(processor, model, YES_NO_PROMPT, [image])
    probabilities = logits[get_label_ids(processor, ["yes", "Yes", "no", "No"])].softmax(0)

    result = make_reranker(readout="yes-no").rank("red", [image])

    assert result.scores[0] == pytest.approx(float(probabilities[:2].sum()), abs=1e-3)


def test_ties_keep_input_order_within_default_depth(processor, model):
    torch.nn.init.zeros_(model.lm_head.weight)

    result = ForwardVLMReranker(processor, model).rank("red", ["", *["same"] * 19])

    assert result.ranked_indices == list(range(20))
    assert result.scores == [pytest.approx(1 / 16)] * 16 + [None] * 4


def test_logits_that_tie_in_bfloat16_are_ordered(processor, model):
    label_ids = get_label_ids(processor, "AB")
    model.to(torch.bfloat16)
    model.model.text_model.norm.register_forward_hook(lambda module, inputs, output: torch.ones_like(output))
    with torch.no_grad():
        model.lm_head.weight[label_ids] = 1
        model.lm_head.weight[label_ids[1], 0] = 1 + 2**-7  # 64 against 64.008, which bfloat16 rounds to 64

    assert ForwardVLMReranker(processor, model).rank("red", ["a", "b"]).ranked_indices == [1, 0]


def test_multi_token_label_is_rejected(processor, model):
    processor.chat_template = processor.chat_template.replace("Assistant:", "Assistant:\t")
    processor.tokenizer.add_tokens(["\tB"])

    with pytest.raises(UnreadableError, match="'B' is not one token"):
        ForwardVLMReranker(processor, model).rank("red", ["a", "b"])


def test_prompt_beyond_context_never_reaches_model(processor, model):
    processor.image_processor.size = {"longest_edge": 384}
    model.register_forward_pre_hook(lambda *_: pytest.fail("The model ran."))

    with pytest.raises(ContextError, match="do_image_splitting"):
        ForwardVLMReranker(processor, model).rank("red", [build_noise_image(seed) for seed in range(16)])


@pytest.fixture
def failing_reranker(processor, model):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("full")

    model.train().register_forward_pre_hook(raise_out_of_memory)
    return ForwardVLMReranker(processor, model)


def test_model_failure_raises_model_error(failing_reranker, model):
    with pytest.raises(ModelError, match="full"):
        failing_reranker.rank("red", ["a", "b"])
    assert model.training


def test_keep_first_stage_gives_no_probabilities(failing_reranker, model):
    result = failing_reranker.rank("red", ["a", "b"], on_error="keep_first_stage")

    assert result.ranked_indices == [0, 1]
    assert result.probabilities is None
    assert result.failure_type == "OutOfMemoryError"
    assert model.training


@pytest.fixture
def private_record(processor, model, tmp_path):
    """An evidence record of inputs that all contain the word "private"."""
    build_noise_image(0).save(tmp_path / "private.png")
    case = RerankCase("one", "private query", [RerankCandidate("private id", tmp_path / "private.png"), "private text"])
    provenance = PROVENANCE | {"checkpoint_id": str(tmp_path / "private" / "tiny")}
    return run_checkpoint_cases(processor, model, [case], **provenance)


def test_evidence_record_has_no_user_content(private_record):
    assert "private" not in json.dumps(private_record)


def test_evidence_record_describes_run(private_record):
    assert private_record["forward_passes"] == 1
    assert private_record["checkpoint_revision"] == "r1"
    assert private_record["device"] == "cpu"
    assert len(private_record["cases"][0]["label_logits"]) == 2
    assert len(private_record["cases"][0]["candidate_digests"]) == 2


@pytest.mark.parametrize(
    "cases",
    [[], [RerankCase("a", "q", ["text"])], [RerankCase("a", "q", [build_noise_image(0)])] * 2],
    ids=["no case", "no image", "repeated id"],
)
def test_invalid_cases_are_rejected(processor, model, cases):
    with pytest.raises(InputError):
        run_checkpoint_cases(processor, model, cases, **PROVENANCE)


def test_evidence_record_of_real_model_survives_json():
    checkpoint = find_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor = transformers.AutoProcessor.from_pretrained(checkpoint.directory, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint.directory, dtype="float32")
    images = [draw_shape(color, 64, 96) for color in ("blue", "green", "red", "black")]

    record = run_checkpoint_cases(
        processor,
        model,
        [RerankCase("shapes", "a red circle", [*images, "tail one", "tail two"], depth=4)],
        checkpoint_id=checkpoint.name,
        checkpoint_revision=checkpoint.revision,
        dataset={"id": "drawn shapes", "revision": "1", "split": "test"},
        seed=0,
    )

    (case,) = json.loads(json.dumps(record))["cases"]
    assert case["forward_passes"] == 1
    assert case["label_ids"][0] == processor.tokenizer.convert_tokens_to_ids("ĠA")
    assert sorted(case["ranked_indices"][:4]) == [0, 1, 2, 3]
    assert case["ranked_indices"][4:] == [4, 5]
    assert [image["original_size"] for image in case["images"]] == [[96, 96]] * 4
    assert case["label_mass"] > 0.05  # below this, the result gets a diagnostic
    weights = np.exp(case["label_logits"])
    assert case["probabilities"] == pytest.approx(weights / weights.sum())
