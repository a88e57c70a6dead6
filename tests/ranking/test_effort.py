"""The work that each effort does, on the default models."""

import pytest
from drawings import DRAWINGS, TEXTS
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas
from samples import build_page_text, write_jsonl, write_pdf
from scans import build_text_image

from sightrank import DiagnosticCode, InputError, ModelError, Reranker, pdf_pages
from sightrank.scoring.calibration import load_calibration

FILLER = "The office opens at nine and closes at five, and visitors sign in at the front desk.\n" * 8
RULES = "Coats and bags stay in the cloakroom until the end of each day, where a clerk looks after them.\n" * 6
PARKING_QUERY = "How much does parking cost for visitors?"
PARKING_TEXTS = [
    f"Parking for visitors\nParking costs 4 euros a day for visitors.\n{FILLER}",
    f"Parking for visitors\nParking costs for visitors are under review.\n{FILLER}",
    *(
        f"{build_page_text(topic)}{RULES}"
        for topic in ("harbour", "orchard", "library", "kitchen", "festival", "workshop")
    ),
]


def has_feature(result, feature_name):
    return [feature_name in features.values for features in result.features]


@pytest.fixture(scope="module")
def parking_pages(tmp_path_factory):
    return pdf_pages(write_pdf(tmp_path_factory.mktemp("parking") / "parking.pdf", PARKING_TEXTS, size=(1200, 792)))


@pytest.fixture(scope="module")
def medium_result(default_reranker, parking_pages):
    return default_reranker.rank(PARKING_QUERY, parking_pages)


def test_medium_effort_reads_excerpts_of_close_pages_only(medium_result):
    assert has_feature(medium_result, "excerpt_yes_no") == [True] * 2 + [False] * 6
    assert not any(has_feature(medium_result, "yes_no"))


def test_medium_effort_counts_excerpts_as_vlm_usage(medium_result):
    assert medium_result.usage[0].role == "vlm"
    assert medium_result.usage[0].tokens == medium_result.prompt_tokens > 0


def test_medium_effort_scores_every_page_without_top_k(medium_result):
    assert None not in medium_result.scores


def test_medium_relevance_is_independent_of_list(default_reranker, parking_pages, medium_result):
    single_result = default_reranker.rank(PARKING_QUERY, parking_pages[:1])

    assert single_result.relevance[0] == medium_result.relevance[0]


def test_settled_list_skips_vlm(default_reranker, parking_pages):
    result = default_reranker.rank(PARKING_QUERY, parking_pages[1:])

    assert result[0].index == 0
    assert result.forward_passes == 0


def test_instruction_leaves_no_contender_settled(default_reranker, parking_pages):
    result = default_reranker.rank(PARKING_QUERY, parking_pages[1:3], instruction="Prefer prices.")

    assert result.forward_passes > 0


def test_medium_effort_shows_image_of_page_with_little_text(default_reranker, tmp_path):
    texts = ["Parking for visitors\ncosts 4 euros a day", "Parking for visitors\ncosts 9 euros a week"]
    slides = pdf_pages(write_pdf(tmp_path / "slides.pdf", texts, size=(800, 200)))

    result = default_reranker.rank(PARKING_QUERY, slides)

    assert has_feature(result, "yes_no") == [True, True]


def test_medium_effort_reads_short_table_as_text(default_reranker, tmp_path):
    rows = "Cars 4 20\nVans 6 30\nBuses 9 45"
    tables = pdf_pages(write_pdf(tmp_path / "tables.pdf", [f"Parking cost for visitors\n{rows}"] * 2))

    result = default_reranker.rank(PARKING_QUERY, tables)

    assert has_feature(result, "excerpt_yes_no") == [True, True]


@pytest.mark.parametrize("effort", ["low", "medium"])
def test_top_k_embeds_only_pages_in_contention(default_reranker, parking_pages, effort):
    result = default_reranker.rank(PARKING_QUERY, parking_pages, top_k=3, effort=effort)

    assert sum(has_feature(result, "opening_similarity")) == 3
    assert [hit.relevance is not None for hit in result] == [True] * 3 + [False] * 5


def test_query_without_common_terms_embeds_every_page(default_reranker, parking_pages):
    result = default_reranker.rank("Where do ships dock?", parking_pages[2:], top_k=1, effort="low")

    assert all(has_feature(result, "opening_similarity"))
    assert result[0].index == 0


def test_low_effort_has_relevance_of_medium_effort(default_reranker, parking_pages, medium_result):
    result = default_reranker.rank(PARKING_QUERY, parking_pages, effort="low")

    assert result.relevance == medium_result.relevance
    assert result.forward_passes == 0


def test_low_effort_skips_cross_encoder(default_reranker):
    result = default_reranker.rank("When are refunds paid?", TEXTS, effort="low")

    assert result[0].index == 1
    assert [usage.role for usage in result.usage] == ["text"]


def test_high_effort_shows_image_of_settled_candidate(default_reranker):
    result = default_reranker.rank("a red circle", DRAWINGS[:1], effort="high")

    assert has_feature(result, "yes_no") == [True]


@pytest.fixture(scope="module")
def illustrated_pages(tmp_path_factory):
    """A page of text whose artwork shows further words, and two pages with only a drawing."""
    path = tmp_path_factory.mktemp("illustrated") / "illustrated.pdf"
    canvas = Canvas(str(path), pagesize=(612, 400))
    for line_index, line in enumerate(build_page_text("harbour").splitlines()):
        canvas.drawString(50, 370 - 20 * line_index, line)
    canvas.drawImage(ImageReader(build_text_image("Saxophone lessons start on Monday")), 50, 0, 425, 300)
    canvas.showPage()
    for drawing in DRAWINGS[::2]:
        canvas.drawImage(ImageReader(drawing), 106, 0, 400, 400)
        canvas.showPage()
    canvas.save()
    return pdf_pages(path)


def test_page_without_text_is_ranked_as_photo(default_reranker, illustrated_pages):
    result = default_reranker.rank("a green triangle", illustrated_pages, effort="low")

    assert [hit.index for hit in result.top(3, min_relevance=0.05)] == [2]
    assert [features.pair_type for features in result.features] == ["page", "page", "photo"]


@pytest.mark.parametrize(("effort", "is_read"), [("medium", True), ("low", False)])
def test_only_low_effort_skips_ocr_of_artwork(default_reranker, illustrated_pages, effort, is_read):
    result = default_reranker.rank("saxophone lessons", illustrated_pages[:1], effort=effort)

    assert ("Saxophone" in result[0].snippet) is is_read


def test_handle_from_low_effort_has_text_of_artwork(illustrated_pages):
    reranker = Reranker(effort="low")
    handles = reranker.prepare(illustrated_pages[:1])

    result = reranker.rank("saxophone lessons", handles, effort="medium")

    assert "Saxophone" in result[0].snippet


def test_fetch_at_low_effort_does_not_load_cross_encoder(tmp_path):
    with Reranker(effort="low", encoders={"picture": None, "cross": tmp_path}) as reranker:
        reranker.fetch()

        with pytest.raises(ModelError):  # the directory is empty
            reranker.rank("When are refunds paid?", TEXTS, effort="medium")


def test_low_effort_without_encoders_ranks_text_by_terms(make_reranker):
    result = make_reranker(encoders="none").rank("refunds", [DRAWINGS[0], *TEXTS], effort="low")

    assert result[0].index == 2
    assert result.forward_passes == 0
    assert (result.hits[-1].index, result.hits[-1].score) == (0, None)
    assert [diagnostic.code for diagnostic in result.diagnostics] == [DiagnosticCode.UNCALIBRATED]


@pytest.mark.parametrize("effort", ["LOW", "", 1, ["low"]])
def test_invalid_effort_raises_under_any_on_error(reranker, effort):
    with pytest.raises(InputError, match="effort must be one of low, medium, high"):
        reranker.rank("red", TEXTS, effort=effort, on_error="keep_first_stage")


@pytest.mark.parametrize("effort", ["low", "medium"])
def test_fitted_calibration_applies_at_its_effort(default_reranker, parking_pages, medium_result, tmp_path, effort):
    rows = [
        {"id": str(index), "pdf": page.metadata["file"], "page": index + 1} for index, page in enumerate(parking_pages)
    ]
    write_jsonl(tmp_path / "corpus.jsonl", rows)
    write_jsonl(tmp_path / "queries.jsonl", [{"id": f"q{index}", "text": PARKING_QUERY} for index in range(10)])
    (tmp_path / "qrels.txt").write_text("".join(f"q{index} 0 1 1\n" for index in range(10)))
    calibration_path = tmp_path / "weights.json"
    default_reranker.evaluate(tmp_path, tmp_path / "report", fit=calibration_path, effort=effort)

    result = Reranker(calibration=calibration_path, effort=effort).rank(PARKING_QUERY, parking_pages)

    assert result.scores[1] / result.scores[0] > medium_result.scores[1] / medium_result.scores[0]
    assert load_calibration(calibration_path).weights_by_pair_type["page"].refinement
