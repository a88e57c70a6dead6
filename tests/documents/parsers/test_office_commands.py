"""Office files on the command line."""

import shutil

import pytest
from samples import build_page_text, write_pdf


@pytest.fixture(scope="module")
def drive_directory(office_directory, tmp_path_factory):
    directory = shutil.copytree(office_directory, tmp_path_factory.mktemp("commands") / "drive")
    write_pdf(directory / "a.pdf", [build_page_text("moon")])
    return directory


@pytest.fixture
def search_top_hit(drive_directory, run_cli):
    """A function that returns the words of the top hit's line. Its report lands among the searched files."""

    def run_search(query):
        result = run_cli("search", query, drive_directory, "--depth", 1, "--html", drive_directory / "hits.html")
        return result.stdout.splitlines()[1].split()

    return run_search


def test_search_prints_slide_number(search_top_hit, drive_directory):
    assert search_top_hit("heron")[-2:] == ["3", str(drive_directory / "deck.pptx")]


def test_search_prints_cell_location(search_top_hit):
    assert search_top_hit("zoe")[-4:] == ["(sheet", "Staff,", "row", "1)"]


def test_eval_retrieves_answers_from_office_files(drive_directory, run_cli, tmp_path):
    dataset_directory = shutil.copytree(drive_directory, tmp_path / "dataset")
    questions = "question,file,page\nmangoes,deck.pptx,4\nparental,letter.docx,\n"
    (dataset_directory / "questions.csv").write_text(questions)

    result = run_cli("eval", dataset_directory, "--out", tmp_path / "output", "--depth", 1, "--json")

    first_stage_output, _, _ = result.stdout.partition("reranked")
    assert '"hit@1": 1.0' in first_stage_output


@pytest.mark.parametrize("arguments", [["search", "moon"], ["index"]], ids=["search", "index"])
def test_damaged_file_exits_with_status_2(run_cli, tmp_path, arguments):
    path = tmp_path / "bad.docx"
    path.write_bytes(b"junk")

    result = run_cli(*arguments, path)

    assert result.exit_code == 2
