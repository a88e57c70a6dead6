"""Text is extracted from a page's text layer and annotations, and by real OCR only where those don't cover it."""

from pathlib import Path

import numpy as np
import pypdfium2
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas
from samples import LETTER_PAGE_SIZE, build_noise_image, build_page_text, write_pdf, write_raw_pdf
from scans import (
    WARRANTY_TEXT,
    build_photo,
    build_text_image,
    draw_text,
    forbid_ocr,
    open_first_page,
    open_image,
    write_scanned_pdf,
)

from sightrank import pdf_pages
from sightrank.documents import tesseract
from sightrank.documents.extracted_text import ExtractedText
from sightrank.documents.inputs import Content, parse_content
from sightrank.documents.regions import locate_words
from sightrank.documents.text_extraction import extract_image_text
from sightrank.storage.store import Store

CYRILLIC_FONT_PATH = Path("/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf")
RUSSIAN_TEXT = "Гарантия на бойлер составляет семь лет.\nИнженер заменил расширительный бак."


def extract_from_pdf(pdf_path) -> ExtractedText:
    return extract_image_text(open_first_page(pdf_path), Store().records)


def extract_from_image(image) -> ExtractedText:
    return extract_image_text(open_image(image), Store().records)


def find_word_box(image, extracted_text, text):
    return next(word.box for word in locate_words(image, extracted_text) if text in word.text)


def preprocess_image(reranker, image) -> Content:
    return reranker.components.ranker.preprocessor.add_image_text(parse_content(image, "test"))


class TestWithoutOcr:
    @pytest.fixture(autouse=True)
    def _forbid_ocr(self, monkeypatch):
        forbid_ocr(monkeypatch)

    @pytest.fixture
    def form_page(self, tmp_path):
        path = tmp_path / "form.pdf"
        canvas = Canvas(str(path), pagesize=(600, 800))
        canvas.acroForm.textfield(name="a", value="dishwasher leak", x=60, y=700, width=300, height=20)
        canvas.acroForm.textfield(name="b", value="concealed", x=60, y=600, annotationFlags="hidden")
        canvas.textAnnotation("ask the plumber", Rect=(10, 10, 30, 30))
        canvas.drawString(60, 500, "Hand this in at the desk. " * 4)
        canvas.showPage()
        canvas.save()
        return open_first_page(path)

    def test_long_text_layer_is_extracted(self, tmp_path):
        path = write_pdf(tmp_path / "page.pdf", [build_page_text("moon")])

        assert extract_from_pdf(path).text.startswith("All about the moon\nthese lines")

    @pytest.mark.parametrize("text", ["Title", ""], ids=["title", "blank"])
    def test_short_text_layer_is_extracted(self, tmp_path, text):
        path = write_pdf(tmp_path / "page.pdf", [text])

        assert extract_from_pdf(path).text == text

    def test_photo_in_pdf_yields_only_caption(self, tmp_path):
        path = write_scanned_pdf(tmp_path / "photo.pdf", build_photo(0), "A caption")

        assert extract_from_pdf(path).text == "A caption"

    @pytest.mark.parametrize(
        "image", [build_photo(1), build_noise_image(0, (640, 480))], ids=["texture", "color-blocks"]
    )
    def test_image_without_text_is_not_page(self, image):
        assert not extract_from_image(image).is_page

    def test_scan_with_invisible_text_layer_is_extracted_once(self, tmp_path):
        scan = open_first_page(write_pdf(tmp_path / "original.pdf", [build_page_text("moon")])).load(1200)
        path = tmp_path / "searchable.pdf"
        canvas = Canvas(str(path), pagesize=LETTER_PAGE_SIZE)
        canvas.drawImage(ImageReader(scan), 0, 0, *LETTER_PAGE_SIZE)
        text_layer = canvas.beginText(50, 712)
        text_layer.setFont("Helvetica", 20, leading=30)
        text_layer.setTextRenderMode(3)  # invisible
        text_layer.textLines(build_page_text("moon"))
        canvas.drawText(text_layer)
        canvas.save()

        assert extract_from_pdf(path).text.count("moon") == 1

    @pytest.mark.parametrize("text", ["dishwasher leak", "ask the plumber"], ids=["field", "comment"])
    def test_annotation_is_extracted(self, form_page, text):
        assert text in extract_image_text(form_page, Store().records).text

    def test_hidden_field_is_omitted(self, form_page):
        assert "concealed" not in extract_image_text(form_page, Store().records).text

    def test_word_in_field_has_field_position(self, form_page):
        extracted_text = extract_image_text(form_page, Store().records)

        left, top, _, _ = find_word_box(form_page, extracted_text, "dishwasher")

        assert (left, top) == pytest.approx((0.1, 0.1), abs=0.01)


class TestScanWithDigitalFooter:
    @pytest.fixture(scope="class")
    @staticmethod
    def page(tmp_path_factory):
        path = tmp_path_factory.mktemp("footer") / "scan.pdf"
        footer = "Downloaded from the portal, for reference only. " * 3
        return open_first_page(write_scanned_pdf(path, build_text_image(), footer))

    @pytest.fixture(scope="class")
    @staticmethod
    def extracted_text(page):
        return extract_image_text(page, Store().records)

    def test_scanned_text_is_extracted(self, extracted_text):
        assert "warranty lasts seven years" in extracted_text.text

    def test_footer_is_not_duplicated_by_ocr(self, extracted_text):
        assert extracted_text.text.count("portal") == 3

    def test_scanned_word_has_box(self, page, extracted_text):
        assert find_word_box(page, extracted_text, "warranty") == pytest.approx((0.11, 0.17, 0.24, 0.23), abs=0.04)

    def test_footer_word_has_box(self, page, extracted_text):
        assert find_word_box(page, extracted_text, "Downloaded") == pytest.approx((0.05, 0.95, 0.13, 0.97), abs=0.01)


def test_garbled_text_layer_is_replaced_by_ocr(tmp_path):
    substitutions = str.maketrans("abcdefghijklmnopqrstuvwxyz", "qwertyuiopasdfghjklzxcvbnm")
    pairs = " ".join(f"<{code:02X}> <{substitute:04X}>" for code, substitute in substitutions.items())
    cmap = f"begincmap 1 begincodespacerange <00> <FF> endcodespacerange 26 beginbfchar {pairs} endbfchar endcmap"
    line_operators = " ".join(f"({line}) '" for line in WARRANTY_TEXT.split("\n"))
    font = "/Font << /G << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /ToUnicode 5 0 R >> >>"
    path = write_raw_pdf(
        tmp_path / "garbled.pdf", f"BT /G 18 Tf 50 700 Td 30 TL {line_operators} ET", font, [("", cmap)]
    )
    garbled_word = "boiler".translate(substitutions)
    assert garbled_word in open_first_page(path).text

    text = extract_from_pdf(path).text

    assert "vessel of the boiler" in text
    assert garbled_word not in text


class TestRotatedScan:
    @pytest.fixture(scope="class", params=[90, 180, 270])
    @staticmethod
    def scan(request):
        return build_text_image().rotate(request.param, expand=True)

    @pytest.fixture(scope="class")
    @staticmethod
    def content(reranker, scan):
        return preprocess_image(reranker, scan)

    def test_text_is_extracted(self, content):
        assert "warranty lasts seven years" in content.all_text

    def test_model_receives_upright_image(self, content):
        assert content.views[0].load().tobytes() == build_text_image().tobytes()

    def test_word_box_refers_to_original_orientation(self, scan, content):
        words = locate_words(content.images[0], content.extracted_texts[0])
        left, top, right, bottom = next(word.box for word in words if word.text == "warranty")

        crop = scan.crop((left * scan.width, top * scan.height, right * scan.width, bottom * scan.height))

        assert np.asarray(crop.convert("L")).mean() < 235  # the background is 255


class TestElongatedImage:
    @pytest.fixture(scope="class")
    @staticmethod
    def content(reranker):
        image = Image.new("RGB", (500, 4000), "white")
        for index in range(16):
            draw_text(image, f"message {index + 10} of the day", (20, 240 * index + 60))
        return preprocess_image(reranker, image)

    def test_each_line_is_extracted_once(self, content):
        message_numbers = [line.split()[1] for line in content.all_text.splitlines()]

        assert message_numbers == [str(number) for number in range(10, 26)]

    def test_model_receives_slices(self, content):
        assert [view.load().size for view in content.views] == [(500, 1000)] * 4


def test_photo_of_document_is_page():
    document = build_text_image(f"{WARRANTY_TEXT}\n{WARRANTY_TEXT}")
    skewed_image = document.rotate(5, Image.Resampling.BICUBIC, fillcolor=(120, 90, 60))
    blurred_image = skewed_image.filter(ImageFilter.GaussianBlur(0.8))
    illumination = np.linspace(0.5, 0.9, document.width)[:, None]
    photo = Image.fromarray((np.asarray(blurred_image) * illumination).astype(np.uint8))

    assert extract_from_image(photo).is_page


def build_drawing():
    drawing = Image.new("RGB", (800, 600), "white")
    ImageDraw.Draw(drawing).ellipse((200, 50, 600, 450), "red")
    return drawing


@pytest.mark.parametrize("image", [build_photo(2), build_drawing()], ids=["photo", "drawing"])
def test_image_with_caption_is_not_page(image):
    captioned_image = image.copy()
    captioned_image.paste("white", (0, 540, 800, 600))
    draw_text(captioned_image, "Taken with the office camera on 3 May", (20, 555))

    assert not extract_from_image(captioned_image).is_page


@pytest.mark.skipif(not CYRILLIC_FONT_PATH.exists(), reason="needs a font with Cyrillic glyphs")
class TestUnsupportedScript:
    @pytest.fixture
    def russian_image(self):
        return build_text_image(RUSSIAN_TEXT, ImageFont.truetype(CYRILLIC_FONT_PATH, 26))

    @staticmethod
    def extract_without_tesseract(image, store) -> ExtractedText:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tesseract, "list_languages", list)
            return extract_image_text(open_image(image), store.records)

    def test_warning_suggests_tesseract(self, russian_image):
        extracted_text = self.extract_without_tesseract(russian_image, Store())

        assert extracted_text.text == ""
        assert "install Tesseract" in extracted_text.read_warning

    def test_cached_failure_is_retried_after_language_is_installed(self, russian_image):
        if "rus" not in tesseract.list_languages():
            pytest.skip("needs Tesseract with Russian")
        store = Store()
        self.extract_without_tesseract(russian_image, store)

        extracted_text = extract_image_text(open_image(russian_image), store.records)

        assert "бойлер" in extracted_text.text
        assert not extracted_text.read_warning


class TestUnembeddedCjkFont:
    @pytest.fixture(scope="class")
    @staticmethod
    def pdf_path(tmp_path_factory):
        font = (
            "/Font << /G << /Type /Font /Subtype /Type0 /BaseFont /STSong-Light /Encoding /UniGB-UCS2-H "
            "/DescendantFonts [<< /Type /Font /Subtype /CIDFontType0 /BaseFont /STSong-Light /CIDSystemInfo "
            "<< /Registry (Adobe) /Ordering (GB1) /Supplement 2 >> "
            "/FontDescriptor << /FontName /STSong-Light /Flags 6 >> >>] >> >>"
        )
        character_codes = "年度报告".encode("utf-16-be").hex()
        path = tmp_path_factory.mktemp("cjk") / "report.pdf"
        return write_raw_pdf(path, f"BT /G 30 Tf 50 700 Td <{character_codes}> Tj ET", font)

    @pytest.fixture(scope="class")
    @staticmethod
    def result(reranker, pdf_path):
        return reranker.rank("报告", pdf_pages(pdf_path))

    def test_text_counts_in_lexical_features(self, result):
        assert result.features[0].values["words"] > 0

    def test_note_appears_only_if_glyphs_are_missing(self, result, pdf_path):
        rendering = pypdfium2.PdfDocument(pdf_path)[0].render().to_pil()
        has_glyphs = np.asarray(rendering).min() < 128

        has_note = any("install Noto" in note for note in result.notes)

        assert has_note != has_glyphs
