"""What a search finds, with real OCR and real encoders."""

import os
import shutil

import pytest
from disks import write_files
from drawings import DRAWINGS
from PIL import ImageOps
from reportlab.pdfgen.canvas import Canvas
from samples import build_page_text, write_pdf

from sightrank import InputError, pdf_pages

PAGE_HEIGHT_POINTS = 792


def get_top_location(result):
    """Return the file name and the page number of the best hit."""
    metadata = result[0].metadata
    return os.path.basename(metadata["file"]), metadata["page"]


class TestMixedFormats:
    @pytest.fixture(scope="class", params=["auto", "none"])
    @classmethod
    def reranker(cls, request, make_reranker):
        return make_reranker(encoders=request.param)

    @pytest.mark.parametrize(
        ("query", "expected_location"),
        [
            pytest.param("volcanoes", ("Report.PDF", 3), id="page"),
            pytest.param("glacier", ("scan.pdf", 1), id="scan"),
            pytest.param("lighthouse", ("notes.md", None), id="passage"),
        ],
    )
    def test_search_finds_each_unit_type(self, reranker, mixed_docs, query, expected_location):
        result = reranker.search(query, mixed_docs, depth=1)

        assert get_top_location(result) == expected_location
        assert query[:5] in result[0].snippet
        assert "broken.pdf is not a readable PDF" in result.notes[0]

    def test_passage_has_line_number(self, reranker, mixed_docs):
        result = reranker.search("lighthouse", mixed_docs, depth=1)

        assert result[0].metadata["line"] == 333

    def test_overlapping_roots_give_each_unit_once(self, reranker, mixed_docs):
        result = reranker.search("anything", [mixed_docs, mixed_docs / "scan.pdf"])

        assert len(result) == 7  # the two identical passages of filler are merged

    def test_search_rejects_missing_path(self, reranker, mixed_docs):
        with pytest.raises(InputError, match="doesn't exist"):
            reranker.search("moon", mixed_docs / "nowhere")


@pytest.fixture(scope="module")
def text_docs(tmp_path_factory):
    texts_by_path = {
        "pets.txt": "Dogs and cats are welcome in the garden as long as they stay on a lead.",
        "AcmeTools_2018.txt": "Revenue grew, and the board thanks all staff for a good year.",
        "AcmeTools_2019.txt": "Revenue grew again, and the board thanks all staff for a good year.",
        "parts.txt": "Shelf nine has washers, XK-4471-B, and other small things.",
        "pump.txt": "The spare seal for the pump has the part number XK-4417-B.",
        "poem.txt": "It was late, the night was green and tea was over.",
        "tea.txt": "Green tea at night keeps you awake, since green tea has caffeine.",
    }
    return write_files(tmp_path_factory.mktemp("texts"), texts_by_path)


@pytest.mark.parametrize(
    ("query", "expected_name"),
    [
        pytest.param("Darf ich meinen Hund mitbringen?", "pets.txt", id="meaning"),
        pytest.param("Acme Tools revenue in 2018", "AcmeTools_2018.txt", id="split name"),
        pytest.param("acmetools revenue FY2019", "AcmeTools_2019.txt", id="joined name"),
        pytest.param("spare seal for the pump xk4471b", "parts.txt", id="code"),
        pytest.param('caffeine "night was green"', "poem.txt", id="phrase"),
    ],
)
def test_text_query_finds_its_file(default_reranker, text_docs, query, expected_name):
    result = default_reranker.search(query, text_docs)

    assert get_top_location(result) == (expected_name, None)


def test_unrelated_query_reports_no_match(default_reranker, text_docs):
    result = default_reranker.search("Which enzyme breaks down lactose?", text_docs)

    assert len(result) == 7
    assert "Nothing is likely to match" in result.notes[-1]


@pytest.fixture(scope="module")
def image_docs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for number, image in enumerate(DRAWINGS):
        image.save(directory / f"{number}.png")
    write_pdf(directory / "a.pdf", [build_page_text("moon") * 2, "Tides rise twice a day in the harbour\n" * 5])
    return directory


def test_image_query_finds_similar_image(default_reranker, image_docs):
    query = ImageOps.mirror(DRAWINGS[2]).resize((180, 180))

    result = default_reranker.search(query, image_docs)

    assert get_top_location(result) == ("2.png", None)


def test_page_image_query_finds_its_page(default_reranker, image_docs):
    query = pdf_pages(image_docs / "a.pdf")[1].content.load(900)

    result = default_reranker.search(query, image_docs)

    assert get_top_location(result) == ("a.pdf", 2)


@pytest.mark.parametrize("is_scan", [False, True], ids=["text layer", "scan"])
def test_regions_cover_snippet(reranker, tmp_path, is_scan):
    answer = "The boiler has a warranty of five years."
    filler_lines = [f"Line {number} is about nothing much." for number in range(14)]
    path = write_pdf(tmp_path / "typed.pdf", ["\n".join([*filler_lines, answer])])
    if is_scan:
        page_image = pdf_pages(path)[0].content.load(1300)
        path = tmp_path / "scan.png"
        page_image.save(path)

    (hit,) = reranker.search("boiler warranty", path)

    ((left, top, right, bottom),) = hit.regions
    assert hit.snippet == answer
    assert (left, right) == pytest.approx((0.08, 0.67), abs=0.04)
    assert top < 495 / PAGE_HEIGHT_POINTS < bottom
    assert bottom - top < 0.05


def write_chart_pdf(path):
    """Write two pages with the same text and different charts."""
    canvas = Canvas(str(path))
    for bar_height in (100, 400):
        canvas.drawString(50, 700, "Sales of the year, by month and by region, in thousands of units sold to customers")
        canvas.rect(100, 100, 200, bar_height, fill=1)
        canvas.showPage()
    canvas.save()


@pytest.fixture(scope="module")
def result_with_duplicates(reranker, tmp_path_factory):
    directory = tmp_path_factory.mktemp("duplicates")
    write_pdf(directory / "a.pdf", [build_page_text("moon"), "", build_page_text("sea")])
    shutil.copy(directory / "a.pdf", directory / "copy.pdf")
    write_pdf(directory / "excerpt.pdf", [build_page_text("moon")])
    write_chart_pdf(directory / "charts.pdf")
    return reranker.search("moon", directory)


def test_duplicate_pages_are_one_hit(result_with_duplicates):
    best_hit = result_with_duplicates[0]

    assert len(result_with_duplicates) == 5
    assert "moon" in best_hit.snippet
    assert len(best_hit.metadata["copies"]) == 2


def test_pages_with_different_charts_are_separate_hits(result_with_duplicates):
    chart_hits = [hit for hit in result_with_duplicates if hit.metadata["file"].endswith("charts.pdf")]

    assert len(chart_hits) == 2


def test_blank_page_ranks_last(result_with_duplicates):
    last_hit = result_with_duplicates[-1]

    assert last_hit.metadata["page"] == 2
    assert last_hit.relevance == 0
