"""The journal, from which an evaluation resumes."""

import logging
import shutil

import pytest
from samples import write_dataset

from sightrank.evaluation.journal import Journal

QUERY_COUNT = 12


@pytest.fixture(scope="module")
def completed_evaluation(reranker, tmp_path_factory):
    """The output directory and the report of an uninterrupted evaluation."""
    directory = tmp_path_factory.mktemp("completed")
    report = reranker.evaluate(write_dataset(directory / "set"), directory / "output")
    return directory / "output", report


@pytest.fixture
def journal_path(completed_evaluation, output_directory):
    """The complete journal, in a copy of its directory."""
    completed_directory, _ = completed_evaluation
    shutil.copytree(completed_directory, output_directory)
    (path,) = output_directory.glob("journal-*")
    return path


def truncate_journal(journal_path):
    """Leave seven complete entries and an incomplete eighth, as a kill would. The first line is empty."""
    journal_lines = journal_path.read_bytes().split(b"\n")[:9]
    journal_path.write_bytes(b"\n".join(journal_lines)[:-20])


def test_interrupted_evaluation_ranks_only_missing_lists(
    completed_evaluation, journal_path, run_eval, set_directory, readout_requests
):
    _, expected_report = completed_evaluation
    truncate_journal(journal_path)

    report = run_eval(set_directory)

    assert report["per_query"] == expected_report["per_query"]
    assert len(readout_requests) == 5


def test_entries_after_incomplete_line_are_reused_without_fusion(
    journal_path, run_eval, set_directory, readout_requests
):
    truncate_journal(journal_path)
    run_eval(set_directory)
    readout_requests.clear()

    run_eval(set_directory, "--no-fusion")

    assert not readout_requests


@pytest.mark.usefixtures("journal_path")
def test_other_readout_ranks_every_list(run_eval, set_directory, readout_requests):
    run_eval(set_directory, "--readout", "yes-no")

    assert len(readout_requests) == QUERY_COUNT


@pytest.mark.usefixtures("journal_path")
def test_only_changed_query_is_ranked_again(run_eval, set_directory, readout_requests):
    queries_path = set_directory / "queries.jsonl"
    queries_path.write_text(queries_path.read_text().replace("kalanium", "other"))

    run_eval(set_directory)

    assert len(readout_requests) == 1


def test_hit_count_is_logged(journal_path, reranker, set_directory, output_directory, caplog):
    truncate_journal(journal_path)

    with caplog.at_level(logging.DEBUG, "sightrank.evaluation"):
        reranker.evaluate(set_directory, output_directory)

    assert f"The journal had 7 of {QUERY_COUNT} lists." in caplog.messages


def test_version_1_journal_opens(tmp_path):
    line = (
        '{"inputs": "k", "signals": [{"kind": "any", "values": {"yes_no": 1.5}}, null], "seconds": 2, "failure": null}'
    )
    (tmp_path / "journal-v1-e10808d43975dc40.jsonl").write_text(line)

    journal = Journal(tmp_path, {})

    assert journal.entries["k"].features[0].values == {"yes_no": 1.5}
