"""Reading and writing TREC runs."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sightrank import InputError
from sightrank.evaluation.dataset import Dataset, get_candidate_ids
from sightrank.evaluation.trec import format_run, read_run, unescape_run_ids

UNSAFE_IDS = st.text(st.sampled_from([*'ab %20#",;\t\u3000\x00\ufeff', "\udce9"]), min_size=1, max_size=4)


@pytest.fixture
def run_path(tmp_path):
    return tmp_path / "first_stage.run"


def test_read_run_orders_as_trec_eval(run_path):
    run_path.write_text("q Q0 a 1 1.0 t\nq Q0 b 2 1 t\r\n\nq\tQ0\tc\t3\t2e0\tt\n")

    assert get_candidate_ids(read_run(run_path)["q"]) == ["c", "b", "a"]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("q1 Q0 a 1 2.5 x\nq1 Q0 b 2 1 x", id="spaces"),
        pytest.param("q1,Q0,a,1,2.5,x\r\n,,,,,\r\nq1, Q0, b, 2, 1, x", id="commas"),
        pytest.param(
            'Run of 2 May;;;;;\nQuery;Q0;Doc;Rank;Score;Tag\n"q1";"Q0";"a";1;2,5;"my run"\nq1;Q0;b;2;1;x',
            id="semicolons",
        ),
        pytest.param("qid\tQ0\tdoc id\trank\tscore\ttag\nq1\tQ0\ta\t1\t2,5\tmy run\nq1\tQ0\tb\t2\t1\tx", id="tabs"),
    ],
)
def test_read_run_accepts_spreadsheet_formats(run_path, text):
    run_path.write_text(text, newline="")

    assert read_run(run_path) == {"q1": [("a", 2.5), ("b", 1)]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("q Q0 a 1 1 t\nq Q0 a 2 0 t", "twice", id="duplicate"),
        pytest.param("q1 Q0 a 1 0,500 t", "line 1: expected", id="ambiguous-comma"),
        pytest.param("q1;Q0;a;1;2,500;x", "line 1", id="ambiguous-comma-with-semicolons"),
        pytest.param("q1 Q0 a 1 2 x\nquery Q0 doc rank score tag", "line 2", id="late-header"),
        pytest.param("q1 Q0 a 1 high x", "line 1", id="non-numeric-score"),
    ],
)
def test_read_run_rejects_invalid_line(run_path, text, message):
    run_path.write_text(text)

    with pytest.raises(InputError, match=message):
        read_run(run_path)


@given(st.lists(UNSAFE_IDS, min_size=1, max_size=4, unique=True), st.lists(UNSAFE_IDS, min_size=1, max_size=8))
@example(["q"], ["a b", "a%20b", "a%2520b"])
def test_any_id_round_trips_through_run_file(tmp_path_factory, query_ids, candidate_ids):
    dataset = Dataset("name", "revision", dict.fromkeys(query_ids), dict.fromkeys(candidate_ids), {})
    orders = {query_id: list(dataset.corpus) for query_id in query_ids}
    path = tmp_path_factory.getbasetemp() / "ids.run"

    path.write_text(format_run(orders, dataset, "tag"), encoding="utf-8")
    run = unescape_run_ids(read_run(path), dataset)

    assert {query_id: get_candidate_ids(scored_list) for query_id, scored_list in run.items()} == orders
