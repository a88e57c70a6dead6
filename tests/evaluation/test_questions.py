"""Sets from a CSV of questions."""

import json
import os

import pytest
from samples import build_page_text, write_pdf

from sightrank import InputError
from sightrank.evaluation.sources import open_dataset
from sightrank.evaluation.trec import read_run

CLEAN_CSV = 'question,file,page\n"moon, harbour?",pdfs/Año 1.pdf,1\n"moon, harbour?",Año 1.pdf,2\nvolcano,Año 1.pdf,3\n'
SPREADSHEET_CSV = (
    "\ufeffsep=;\r\nMy list;;\r\n\r\nPage;File ;QUESTION\r\n1;año 1.PDF;moon, harbour?\r\n;;\r\n"
    "2.0;pdfs\\Año 1.pdf;moon, harbour?\r\n3;Año 1.pdf;volcano"
)
parametrize_csv_text = pytest.mark.parametrize("csv_text", [CLEAN_CSV, SPREADSHEET_CSV], ids=["clean", "spreadsheet"])


@pytest.fixture
def document_directory(tmp_path):
    (tmp_path / "docs/pdfs").mkdir(parents=True)
    write_pdf(
        tmp_path / "docs/pdfs/Año 1.pdf",
        [build_page_text("moon"), build_page_text("harbour"), build_page_text("volcano")],
    )
    return tmp_path / "docs"


@pytest.fixture
def questions_path(document_directory):
    return document_directory / "questions.csv"


@parametrize_csv_text
def test_rows_become_qrels(document_directory, questions_path, csv_text):
    questions_path.write_text(csv_text)

    dataset = open_dataset(str(document_directory))

    assert dataset.qrels == {
        "q1": {"pdfs/Año 1.pdf#page=1": 1, "pdfs/Año 1.pdf#page=2": 1},
        "q2": {"pdfs/Año 1.pdf#page=3": 1},
    }


@parametrize_csv_text
def test_search_is_first_stage_for_questions(run_eval, questions_path, output_directory, csv_text):
    questions_path.write_text(csv_text)

    report = run_eval(questions_path)

    assert report["evidence"]["first_stage"] == "search"
    assert report["first_stage"]["nDCG@5"] == 1
    assert len(read_run(output_directory / "reranked.run")["q1"]) == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        pytest.param("a,other.pdf,1", "matches 0", id="unknown-file"),
        pytest.param("a,Año 1.pdf,4", "pages 1 to 3", id="page-out-of-range"),
        pytest.param('a,Año 1.pdf,"1,2"', "one whole number", id="page-list"),
        pytest.param("a,Año 1.pdf,", "pages 1 to 3", id="empty-page"),
        pytest.param("a,b,Año 1.pdf,1", "more cells", id="unquoted-separator"),
    ],
)
def test_error_names_invalid_row(document_directory, questions_path, row, message):
    questions_path.write_text(f"question,file,page\n{row}\n")

    with pytest.raises(InputError, match=f"line 2.*{message}"):
        open_dataset(str(document_directory))


def test_questions_without_page_column_mark_whole_files(tmp_path):
    write_pdf(tmp_path / "manual.pdf", ["moon", "harbour"])
    (tmp_path / "notes.txt").write_text("volcano")
    (tmp_path / "questions.csv").write_text("question,file\nmoon?,manual.pdf\nvolcano?,notes.txt\n")

    dataset = open_dataset(str(tmp_path))

    assert dataset.qrels == {"q1": {"manual.pdf#page=1": 1, "manual.pdf#page=2": 1}, "q2": {"notes.txt": 1}}
    assert 'no "page" column' in dataset.diagnostics[0].message


@pytest.mark.parametrize("page_column", ["Page No.", "page_number"])
def test_page_column_aliases_are_recognized(tmp_path, page_column):
    write_pdf(tmp_path / "manual.pdf", ["moon", "harbour"])
    (tmp_path / "questions.csv").write_text(f"question,file,{page_column}\nharbour?,manual.pdf,2\n")

    assert open_dataset(str(tmp_path)).qrels == {"q1": {"manual.pdf#page=2": 1}}


class TestUnusualFiles:
    @pytest.fixture(autouse=True)
    def _write_unusual_files(self, document_directory, questions_path):
        non_utf8_path = document_directory / os.fsdecode(b"caf\xe9.pdf")
        write_pdf(document_directory / "named.pdf", [build_page_text("tide")]).rename(non_utf8_path)
        write_pdf(document_directory / "locked.pdf", ["secret"], encrypt="word")
        (document_directory / "empty.pdf").touch()
        questions_path.write_text("question,file,page\nvolcano,Año 1.pdf,3\n")

    def test_unreadable_files_are_skipped_with_note(self, run_cli, document_directory, output_directory):
        result = run_cli("eval", document_directory, "--out", output_directory, "--encoders", "none")

        assert result.exit_code == 0
        assert "locked.pdf needs a password" in result.stderr
        assert "empty.pdf" in result.stderr

    def test_run_with_non_utf8_name_can_be_first_stage(self, run_eval, vlm_reranker, document_directory, tmp_path):
        vlm_reranker.evaluate(document_directory, tmp_path / "first")
        first_report = json.loads((tmp_path / "first/report.json").read_text())
        run_path = tmp_path / "first/reranked.run"

        second_report = run_eval(document_directory, "--run", run_path, "--encoders", "none")

        assert "caf%" in run_path.read_text()
        assert second_report["first_stage"] == first_report["reranked"]

    def test_question_on_unreadable_file_raises(self, document_directory, questions_path):
        questions_path.write_text("question,file,page\nsecret,locked.pdf,1\n")

        with pytest.raises(InputError, match=r"line 2.*needs a password"):
            open_dataset(str(document_directory))
