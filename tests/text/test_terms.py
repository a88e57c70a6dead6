"""Tokenization and stemming."""

from sightrank.text.terms import extract_words


def test_inflected_forms_have_same_stems():
    assert extract_words("The CAFÉS of FY2017, running") == extract_words("cafe fy 2017 runs")


def test_only_unspaced_scripts_are_split_by_character():
    assert extract_words("年度报告 Привет हिन्दी") == ["年", "度", "报", "告", "привет", "हिन्दी"]
