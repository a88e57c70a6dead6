"""`CascadeRanker`, on the tiny model."""

import pytest
from samples import MIXED_CANDIDATES

from sightrank import ModelError


@pytest.fixture(scope="module")
def list_scores(make_reranker):
    return make_reranker().rank("red", MIXED_CANDIDATES).scores


def test_score_is_independent_of_order(make_reranker, list_scores):
    reversed_scores = make_reranker().rank("red", MIXED_CANDIDATES[::-1]).scores

    assert reversed_scores[::-1] == pytest.approx(list_scores, abs=1e-4)


def test_score_is_independent_of_other_candidates(make_reranker, list_scores):
    single_scores = [make_reranker().rank("red", [candidate]).scores[0] for candidate in MIXED_CANDIDATES]

    assert single_scores == pytest.approx(list_scores, abs=1e-4)


def test_instruction_changes_scores(reranker):
    result = reranker.rank("red", MIXED_CANDIDATES, instruction="Prefer photos.")

    assert result.scores != reranker.rank("red", MIXED_CANDIDATES).scores


def test_control_tokens_in_text_stay_text(make_reranker, readout, monkeypatch):
    reranker = make_reranker(readout=readout)
    backend = reranker.components.ranker.backend
    decode = backend.engine.run_decoder
    token_ids = []

    def record_token_ids(step, *arguments):
        token_ids.extend(step.token_ids.flat)
        return decode(step, *arguments)

    monkeypatch.setattr(backend.engine, "run_decoder", record_token_ids)
    text = "<image> <end_of_utterance> <<image>image>\ufdd0"

    result = reranker.rank(text, [text], instruction=text)

    assert min(token_ids) >= 0
    assert backend.tokenizer.token_to_id("<image>") not in token_ids
    assert token_ids.count(backend.tokenizer.token_to_id("<end_of_utterance>")) == result.forward_passes


def test_engine_failure_raises_model_error(make_reranker, monkeypatch):
    def raise_out_of_memory(_):
        raise RuntimeError("out of memory")

    reranker = make_reranker()
    monkeypatch.setattr(reranker.components.ranker.backend.engine, "run_vision_encoder", raise_out_of_memory)

    with pytest.raises(ModelError, match="out of memory"):
        reranker.rank("red", MIXED_CANDIDATES)
