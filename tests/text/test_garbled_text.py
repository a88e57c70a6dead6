"""`is_garbled` distinguishes text in any language from a text layer with wrong character codes."""

import pytest

from sightrank.text.language import is_garbled

TEXTS_BY_LANGUAGE = {
    "german": "Die Prüfung der Wärmepumpe ist beendet, und der Geschäftsführer unterschreibt den Bericht.",
    "polish": "Przedsiębiorstwo zwiększyło sprzedaż w trzecim kwartale bieżącego roku o dziesięć procent.",
    "russian": "Гарантия на бойлер составляет семь лет с момента установки оборудования.",
    "japanese": "本年度の売上高は前年に比べて大幅に増加し、営業利益も過去最高を更新しました。",
    "vietnamese": "Thời hạn bảo hành của nồi hơi là bảy năm kể từ ngày lắp đặt thiết bị.",
    "english-table": "Net sales $ 32,765 $ 31,657 (3.5)% Operating income 7,207 7,692 Total assets ....... 36,500",
}


def replace_with_glyph_numbers(text, first_code_point):
    """Simulate a font without a Unicode mapping, whose glyph numbers are read as code points."""
    return "".join(" " if character == " " else chr(first_code_point + ord(character) % 500) for character in text)


@pytest.mark.parametrize("language", TEXTS_BY_LANGUAGE)
def test_natural_text_is_not_garbled(language):
    assert not is_garbled(TEXTS_BY_LANGUAGE[language])


@pytest.mark.parametrize("first_code_point", [0xE000, 0x3400], ids=["private-use", "rare-cjk"])
@pytest.mark.parametrize("language", TEXTS_BY_LANGUAGE)
def test_glyph_numbers_are_garbled(language, first_code_point):
    assert is_garbled(replace_with_glyph_numbers(TEXTS_BY_LANGUAGE[language], first_code_point))
