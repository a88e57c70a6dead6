"""What `readout="choice"` adds to a result, on the tiny model."""

import pytest

from sightrank import InputError


@pytest.fixture(scope="module")
def long_list_result(make_reranker):
    reranker = make_reranker(readout="choice", passes=5, none_option=True)
    return reranker.rank("red", [f"text {number}" for number in range(40)])


def test_windows_shrink_to_fit_context(make_reranker):
    result = make_reranker(readout="choice").rank("red", [f"{number} " + "x" * 200 for number in range(16)])

    assert "Windows were shrunk to 6 candidates to fit the model's context." in result.notes
    assert sum(result.probabilities) == pytest.approx(1)


def test_long_list_uses_requested_passes(long_list_result):
    assert long_list_result.forward_passes == 5


def test_none_option_completes_probabilities(long_list_result):
    assert sum(long_list_result.probabilities) + long_list_result.none_probability == pytest.approx(1)


def test_choice_has_no_relevance(long_list_result):
    assert long_list_result.relevance == [None] * 40
    with pytest.raises(InputError, match="choice readout"):
        long_list_result.top(3, min_relevance=0.5)


def test_low_label_mass_adds_note(make_reranker):
    result = make_reranker(readout="choice").rank("red", ["a", "b"])

    assert result.label_mass < 0.05
    assert "isn't answering" in result.notes[-1]
