"""The Python API, on the tiny model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import MIXED_CANDIDATES, build_noise_image

from sightrank import InputError, ModelError, MultimodalInput, RerankCandidate, Reranker, RerankRequest


@pytest.fixture(scope="module")
def depth_limited_result(reranker):
    return reranker.rank(
        "red", [RerankCandidate("first", build_noise_image(0), {"k": 1}), *MIXED_CANDIDATES[1:]], depth=4
    )


def test_default_readout_is_pointwise(depth_limited_result):
    assert depth_limited_result.readout == "pointwise"
    assert depth_limited_result.probabilities is None
    assert depth_limited_result.label_mass is None


def test_rank_sorts_hits_by_score(depth_limited_result):
    scores = depth_limited_result.scores

    assert depth_limited_result.ranked_indices[:4] == sorted(range(4), key=lambda index: -scores[index])


def test_candidate_beyond_depth_stays_last_unscored(depth_limited_result):
    assert depth_limited_result.ranked_ids[4] == "4"
    assert depth_limited_result.scores[4] is None


def test_candidate_beyond_depth_is_not_opened(reranker, tmp_path):
    result = reranker.rank("red", ["a", tmp_path / "missing.png"], depth=1)

    assert result.scores[1] is None


def test_hit_keeps_candidate_identity(depth_limited_result):
    (hit,) = [hit for hit in depth_limited_result if hit.index == 0]

    assert hit.id == "first"
    assert hit.metadata == {"k": 1}


def test_top_returns_best_hits(depth_limited_result):
    assert depth_limited_result.top(2) == list(depth_limited_result)[:2]


def test_top_filters_by_min_relevance(depth_limited_result):
    threshold = sorted(depth_limited_result.relevance[:4])[-2]

    hits = depth_limited_result.top(9, min_relevance=threshold)

    assert hits == [hit for hit in depth_limited_result.hits[:4] if hit.relevance >= threshold]


def test_timings_list_stages_in_order(depth_limited_result):
    timings = depth_limited_result.timings

    assert list(timings) == ["preprocess", "prefilter", "score", "fuse", "highlight"]
    assert min(timings.values()) > 0


@pytest.mark.parametrize("readout", ["pointwise", "choice", "yes-no"])
def test_concurrent_requests_score_as_serial_ones(make_reranker, readout):
    requests = [
        ("red", MIXED_CANDIDATES),
        ("a blue one", MIXED_CANDIDATES[:2]),
        (build_noise_image(5), MIXED_CANDIDATES[1:]),
    ]
    expected_scores = [make_reranker(readout=readout).rank(*request).scores for request in requests]
    shared_reranker = make_reranker(readout=readout)

    with ThreadPoolExecutor(6) as pool:
        threaded_results = list(pool.map(lambda request: shared_reranker.rank(*request), requests * 2))
    batch_results = shared_reranker.rank_many(requests * 2)

    for results in (threaded_results, batch_results):
        for result, scores in zip(results, expected_scores * 2, strict=True):
            assert result.scores == pytest.approx(scores, abs=1e-4)


def test_rank_many_reads_requests_lazily(reranker):
    def generate_requests():
        yield {"query": "red", "candidates": MIXED_CANDIDATES, "depth": 1}
        yield RerankRequest("red", MIXED_CANDIDATES, depth=2)
        raise AssertionError("rank_many read a third request")

    results = reranker.rank_many(generate_requests())

    assert next(results).scores.count(None) == 4
    assert next(results).scores.count(None) == 3


@pytest.mark.parametrize(
    ("invalid_request", "message"),
    [((" ", ["a"]), "The query is blank"), ({"query": "a"}, "A request must be"), (("a", [3]), "candidate 0 is a int")],
)
def test_rank_many_error_names_request_index(reranker, invalid_request, message):
    with pytest.raises(InputError, match=f"^Request 1: {message}"):
        list(reranker.rank_many([("a", []), invalid_request]))


def test_first_stage_changes_scores_but_not_relevance(reranker):
    unfused_result = reranker.rank("red", MIXED_CANDIDATES)

    fused_result = reranker.rank("red", MIXED_CANDIDATES, first_stage_scores=[5, 1, 4, 2, 3])

    assert fused_result.relevance == unfused_result.relevance
    assert fused_result.scores != unfused_result.scores
    assert fused_result.unfused_scores == unfused_result.scores


@pytest.mark.parametrize(("scale", "offset"), [(1e300, 0), (1e-3, -7)])
def test_first_stage_scale_does_not_matter(reranker, scale, offset):
    first_stage_scores = np.array([5.0, 1, 4, 2, 3])
    expected = reranker.rank("red", MIXED_CANDIDATES, first_stage_scores=first_stage_scores)

    result = reranker.rank("red", MIXED_CANDIDATES, first_stage_scores=first_stage_scores * scale + offset)

    assert result.scores == pytest.approx(expected.scores)


def test_keep_first_stage_returns_input_order_on_error(reranker):
    result = reranker.rank("red", ["a", b"corrupt", "c"], on_error="keep_first_stage")

    assert result.ranked_ids == ["0", "1", "2"]
    assert result.scores == [None] * 3
    assert result.failure_type == "InputError"


def test_rank_rejects_file_names_as_text(reranker):
    with pytest.raises(InputError, match=r"Path\(name\).*MultimodalInput\(text=name\)"):
        reranker.rank("red", ["a.jpg", "My Report.PDF"])


def test_rank_accepts_file_names_marked_as_text(reranker):
    assert len(reranker.rank("red", [MultimodalInput("a.jpg"), "b.jpg"])) == 2


def test_rank_accepts_sentence_ending_in_url(reranker):
    result = reranker.rank("form", ["Download the form at https://example.org/apply.pdf"])

    assert result.scores[0] is not None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": " "}, "query is blank"),
        ({"candidates": "text"}, "must be a list"),
        ({"candidates": [3]}, "candidate 0 is a int"),
        ({"candidates": ["\ud800"]}, "not valid Unicode"),
        ({"candidates": [MultimodalInput(images=["a.png"])]}, "never opened"),
        ({"candidates": [RerankCandidate("x", "a"), RerankCandidate("x", "b")]}, "have the id 'x'"),
        ({"depth": 0}, "depth"),
        ({"on_error": "ignore"}, "on_error"),
        ({"first_stage_scores": [1]}, "each of the 2"),
        ({"first_stage_scores": [1, float("nan")]}, "finite"),
    ],
)
def test_rank_rejects_invalid_argument(reranker, arguments, message):
    with pytest.raises(InputError, match=message):
        reranker.rank(**{"query": "red", "candidates": ["a", "b"]} | arguments)


@pytest.mark.parametrize("top_k", [0, -1, 1.5, True])
def test_rank_rejects_invalid_top_k_under_any_on_error(reranker, top_k):
    with pytest.raises(InputError, match="top_k"):
        reranker.rank("a", ["b"], top_k=top_k, on_error="keep_first_stage")


def test_constructor_rejects_directory_without_model(tmp_path):
    with pytest.raises(ModelError, match=r"config\.json"):
        Reranker(tmp_path)


def test_constructor_rejects_missing_device(make_reranker):
    with pytest.raises(ModelError, match="can't be loaded on cuda:99"):
        make_reranker(device="cuda:99")
