"""Blanks, duplicates, long texts and instructions, on the tiny model."""

import pytest
from samples import build_noise_image, encode_image

from sightrank import ContextError


@pytest.fixture
def readout_reranker(make_reranker, readout):
    return make_reranker(readout=readout)


def test_blank_candidates_rank_last(readout_reranker):
    result = readout_reranker.rank("red", ["", "a", " \n"], first_stage_scores=[9, 1, 5])

    assert result.ranked_indices == [1, 0, 2]
    assert sum("blank" in note for note in result.notes) == 2


@pytest.mark.parametrize(("candidates", "expected_ids"), [([], []), (["one"], ["0"])], ids=["empty", "single"])
def test_short_list_is_ranked(readout_reranker, candidates, expected_ids):
    assert [hit.id for hit in readout_reranker.rank("red", candidates)] == expected_ids


def test_duplicates_are_scored_as_one_candidate(readout_reranker):
    distinct_candidates = [build_noise_image(0), "b", encode_image(build_noise_image(1))]

    result = readout_reranker.rank("red", [*distinct_candidates, build_noise_image(0)])

    assert result.scores[0] == result.scores[3]
    assert result.scores[:3] == pytest.approx(readout_reranker.rank("red", distinct_candidates).scores, abs=1e-5)
    assert result.ranked_indices.index(3) == result.ranked_indices.index(0) + 1


def test_only_long_candidate_is_truncated(readout_reranker):
    result = readout_reranker.rank("red", ["short", "长 text " * 14_000])

    truncation_notes = [note for note in result.notes if "cut" in note]
    assert truncation_notes == ["The text of candidate 1 was cut from 97,999 to 1,194 characters."]


def test_prompt_beyond_context_raises_context_error(reranker):
    with pytest.raises(ContextError, match="context is 2,048"):
        reranker.rank("y" * 1500, ["x" * 1500])


def test_instruction_whitespace_is_collapsed(make_reranker, readout):
    expected = make_reranker(readout=readout).rank("red", ["a", "b"], instruction="Be strict.")

    result = make_reranker(readout=readout).rank("red", ["a", "b"], instruction="Be \n strict.")

    assert result.scores == expected.scores
