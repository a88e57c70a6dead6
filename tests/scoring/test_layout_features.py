"""Page numbers, captions, headings and term proximity."""

import pytest

from sightrank.scoring import layout


def extract_features(text, query="rainfall by region in Table 3"):
    return layout.compute_layout_features(query, "x\n" * 6 + text, None)


@pytest.mark.parametrize(
    ("query", "expected_pages"),
    [
        ("the date on page 14", {14}),
        ("fax on Page fourteen?", {14}),
        ("pp. 3-5", {3, 4, 5}),
        ("slides 2 and 7", {2, 7}),
        ("the third slide", {3}),
        ("on the 21st page", {21}),
        ("the cover", {1}),
        ("auf Seite 9", {9}),
        ("第4页", {4}),
        ("how many pages does it cover", set()),
        ("web pages in 2020", set()),
    ],
)
def test_page_numbers_are_parsed_from_query(query, expected_pages):
    assert layout.parse_page_references(query) == expected_pages


@pytest.mark.parametrize(
    ("text", "expected"), [("TABLE 3: Rain", 1), ("as in Table 3", 0), ("Table 31", 0), ("Figure 3", 0)]
)
def test_named_caption_matches_only_caption_itself(text, expected):
    assert extract_features(text)["named_caption"] == expected


def test_proximity_prefers_adjacent_terms():
    near = extract_features("rainfall of each region")
    far = extract_features("rainfall " + "dry " * 30 + "region")

    assert near["proximity"] > far["proximity"]


def test_heading_outscores_sentence():
    heading = extract_features("Rainfall by Region")
    sentence = extract_features("The rainfall fell in each region.")

    assert heading["heading"] > sentence["heading"]


def test_named_page_matches_printed_page_number():
    assert extract_features("Page 12 of 40", "see page 12")["named_page"] == 1


@pytest.mark.parametrize(
    ("line", "is_row"),
    [
        ("Net sales $ 32,765 $ 31,657", True),
        ("Interest (350) (322)", True),
        ("Margin 22.0 % 24.3 %", True),
        ("Impairment — 271 14", True),
        ("Sales rose by 4% to 32,765 in 2018", False),
        ("2017 2018", False),
        ("Chapter 2 14a", False),
    ],
)
def test_table_row_has_label_and_numbers(line, is_row):
    assert (extract_features(line)["table_rows"] > 0) is is_row


def test_length_penalty_starts_at_200_words_and_is_bounded():
    penalties = [extract_features("word " * word_count)["length_penalty"] for word_count in (100, 400, 2000, 9000)]

    assert 0 == penalties[0] > penalties[1] > penalties[2] == penalties[3]
