"""What the default models rank first, and what passes the threshold."""

import pytest
from demo import QUESTIONS
from drawings import DRAWINGS, SHAPES, TEXTS, draw_shape

THRESHOLD = 0.05
REFUND_TEXT = TEXTS[1]
FERRY_TEXT = TEXTS[2]


def get_relevant_indices(result, max_count):
    return [hit.index for hit in result.top(max_count, min_relevance=THRESHOLD)]


@pytest.fixture
def demo_pages(report_pages):
    return [report_pages[number - 1] for number in (2, 3, 5, 6)]


@pytest.mark.parametrize(("question", "expected_page"), list(zip(QUESTIONS, [3, 5], strict=True)))
def test_demo_question_finds_only_its_page(default_reranker, demo_pages, question, expected_page):
    result = default_reranker.rank(question, demo_pages)

    assert result[0].metadata["page"] == expected_page
    assert len(get_relevant_indices(result, 4)) == 1


def test_off_topic_question_matches_no_page(default_reranker, demo_pages):
    result = default_reranker.rank("Which enzyme breaks down lactose in the small intestine?", demo_pages)

    assert get_relevant_indices(result, 4) == []


@pytest.mark.parametrize(("index", "caption"), list(enumerate(SHAPES)))
def test_caption_finds_image(default_reranker, index, caption):
    assert default_reranker.rank(caption, DRAWINGS)[0].index == index


@pytest.mark.parametrize("index", range(len(DRAWINGS)))
def test_image_finds_caption(default_reranker, index):
    assert default_reranker.rank(DRAWINGS[index], list(SHAPES))[0].index == index


@pytest.mark.parametrize("index", range(len(DRAWINGS)))
def test_image_finds_similar_image(default_reranker, index):
    rotated_drawings = [draw_shape(*shape, size=180).rotate(20, fillcolor="white") for shape in SHAPES.values()]

    assert default_reranker.rank(DRAWINGS[index], rotated_drawings)[0].index == index


def test_search_finds_image_by_content(default_reranker, tmp_path):
    for index, image in enumerate(DRAWINGS):
        image.save(tmp_path / f"{index}.png")

    result = default_reranker.search("triangle", tmp_path, depth=1)

    assert result[0].metadata["file"].endswith("2.png")


def test_threshold_keeps_every_relevant_text(default_reranker):
    answers = [f"The capital of France is Paris, {ending}." for ending in ("on the Seine", "a large city", "as ever")]
    distractors = ["Bread needs flour, water and yeast.", "The train leaves at noon.", "Owls hunt at night."]

    result = default_reranker.rank("What is the capital of France?", distractors + answers)

    assert sorted(get_relevant_indices(result, 6)) == [3, 4, 5]


def test_int8_score_is_independent_of_other_candidates(default_reranker):
    candidates = [*DRAWINGS, "a red circle is round", "nothing of the kind " * 30]
    list_scores = default_reranker.rank("a red circle", candidates, effort="high").scores

    single_scores = [
        default_reranker.rank("a red circle", [candidate], effort="high").scores[0] for candidate in candidates
    ]

    assert single_scores == pytest.approx(list_scores, abs=0.01)


@pytest.mark.parametrize("answer_offset", [0, 3000, 200_000])
def test_answer_is_found_anywhere_in_long_text(default_reranker, answer_offset):
    filler = "The committee met in the old library, and talked about the garden. " * 4000
    near_miss = "Our shop takes cards and cash, and items can be tried on. " + filler
    answer = f"{filler[:answer_offset]} {REFUND_TEXT} {filler}"

    result = default_reranker.rank("When are refunds paid?", [near_miss, answer])

    assert result[0].index == 1
    assert result[0].relevance > THRESHOLD > result[1].relevance
    assert "Refunds" in result[0].snippet


@pytest.mark.parametrize("query", ["Wie bekomme ich mein Geld zurück?", "退款多久能到账？", "When will I be refunded?"])
def test_text_is_found_across_languages_without_vlm(default_reranker, query):
    result = default_reranker.rank(query, TEXTS)

    assert get_relevant_indices(result, 4) == [1]
    assert result.forward_passes == 0
    assert result.relevance == [default_reranker.rank(query, [text]).relevance[0] for text in TEXTS]


@pytest.mark.parametrize("query", ["Auf dem Bild ist ein grünes Dreieck", "Зелёный треугольник на белом фоне"])
def test_photo_is_found_across_languages(default_reranker, query):
    assert get_relevant_indices(default_reranker.rank(query, DRAWINGS), 3) == [2]


def test_page_is_found_across_languages_without_vlm(default_reranker, report_pages):
    result = default_reranker.rank("Wie viel kostet eine Eintrittskarte für die ganze Familie?", report_pages)

    assert result[0].metadata["page"] == 5
    assert result.forward_passes == 0


@pytest.fixture
def candidates_by_type(report_pages):
    texts = [f"{FERRY_TEXT} {text} {FERRY_TEXT}" for text in TEXTS]
    return {"pages": report_pages, "texts": texts, "images": DRAWINGS}


@pytest.mark.parametrize(
    ("candidate_type", "keyword", "expected_index"),
    [("pages", "newts", 7), ("texts", "refunds", 1), ("images", "triangle", 2)],
)
def test_present_keyword_passes_threshold(
    default_reranker, candidates_by_type, candidate_type, keyword, expected_index
):
    result = default_reranker.rank(keyword, candidates_by_type[candidate_type])

    assert get_relevant_indices(result, 1) == [expected_index]


@pytest.mark.parametrize("candidate_type", ["pages", "texts", "images"])
def test_absent_keyword_is_unlikely(default_reranker, candidates_by_type, candidate_type):
    assert default_reranker.rank("saxophone", candidates_by_type[candidate_type]).likely is False
