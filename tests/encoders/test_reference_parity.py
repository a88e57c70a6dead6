"""A named encoder with supported settings gives the outputs of sentence-transformers."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from tiny_encoders import (
    MODEL_SETTINGS,
    POOLING_SETTINGS,
    QUERY,
    SPACE_CHANGING_SETTINGS,
    TEXTS,
    TOKENIZER_SETTINGS,
    TRANSFORMER_SETTINGS,
    open_encoder,
    requires_int8,
    save_gemma3,
    update_json,
)

OTHER_SUPPORTED_SETTINGS = [
    pytest.param(TRANSFORMER_SETTINGS, {"max_seq_length": 20}, id="max_seq_length"),
    pytest.param(TOKENIZER_SETTINGS, {"padding_side": "left"}, id="left_padding"),
    pytest.param(POOLING_SETTINGS, {"include_prompt": False}, id="include_prompt_without_prompt"),
    pytest.param(POOLING_SETTINGS, {"pooling_mode": "lasttoken"}, id="lasttoken"),
]

pytestmark = pytest.mark.usefixtures("export_in_process")


def assert_matches_reference(directory, dtype="float32", query_prompt_name=None, document_prompt_name=None):
    reference = SentenceTransformer(str(directory), device="cpu", local_files_only=True)
    documents = [text.strip() for text in TEXTS]
    expected_query = reference.encode([QUERY], prompt_name=query_prompt_name, normalize_embeddings=True)
    expected_documents = reference.encode(
        documents, prompt_name=document_prompt_name, normalize_embeddings=True, batch_size=1
    )

    encoder = open_encoder(directory, dtype=dtype)
    embeddings = np.vstack([encoder.encode_query(QUERY), *encoder.encode(documents)])

    tolerance = 0.05 if dtype == "int8" else 1e-3
    np.testing.assert_allclose(embeddings, np.vstack([expected_query, expected_documents]), atol=tolerance)


@pytest.mark.parametrize("is_bidirectional", [False, True], ids=["causal", "bidirectional"])
def test_gemma3_matches_reference(tmp_path, is_bidirectional):
    directory = save_gemma3(tmp_path / "gemma", use_bidirectional_attention=is_bidirectional)

    assert_matches_reference(directory)


@requires_int8
def test_int8_engine_matches_reference_under_all_applied_settings(tmp_path):
    directory = save_gemma3(tmp_path / "gemma", use_bidirectional_attention=True)
    update_json(directory / MODEL_SETTINGS, truncate_dim=48, prompts={"task": "True: "}, default_prompt_name="task")
    update_json(directory / TRANSFORMER_SETTINGS, do_lower_case=True)

    assert_matches_reference(directory, "int8")


@pytest.mark.parametrize(("file_name", "settings"), SPACE_CHANGING_SETTINGS + OTHER_SUPPORTED_SETTINGS)
def test_supported_setting_matches_reference(bert_directory, file_name, settings):
    update_json(bert_directory / file_name, **settings)

    assert_matches_reference(bert_directory)


@pytest.mark.parametrize("document_prompt_name", ["document", "passage", "corpus"])
def test_task_prompts_override_default_prompt(bert_directory, document_prompt_name):
    prompts = {"query": "Question: ", document_prompt_name: "Candidate: ", "task": "True: "}
    update_json(bert_directory / MODEL_SETTINGS, prompts=prompts, default_prompt_name="task")

    assert_matches_reference(bert_directory, query_prompt_name="query", document_prompt_name=document_prompt_name)


def test_cross_encoder_applies_default_prompt(cross_encoder_directory):
    update_json(cross_encoder_directory / MODEL_SETTINGS, prompts={"task": "True: "}, default_prompt_name="task")
    reference = CrossEncoder(str(cross_encoder_directory), device="cpu", local_files_only=True)
    pairs = [(QUERY, text.strip()) for text in TEXTS]
    expected_logits = reference.predict(pairs, activation_fn=torch.nn.Identity())

    logits = open_encoder(cross_encoder_directory, "cross").score(QUERY, TEXTS)

    assert logits == pytest.approx(expected_logits, abs=1e-4)
