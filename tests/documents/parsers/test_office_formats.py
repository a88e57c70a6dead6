"""The same document has the same units and locations in each format that LibreOffice saves it in."""

import pytest
from parser_samples import build_zip, find_image_location, find_text_location, join_texts, read_units

from sightrank import InputError, read_file

LETTER_FORMATS_WITH_SECTIONS = ["original", "docx", "odt"]
LETTER_FORMATS = [*LETTER_FORMATS_WITH_SECTIONS, "doc", "rtf", "epub"]
PRESENTATION_FORMATS = ["original", "pptx", "odp"]
WORKBOOK_FORMATS_WITH_OBJECTS = ["original", "xlsx", "ods"]
WORKBOOK_FORMATS = [*WORKBOOK_FORMATS_WITH_OBJECTS, "xls"]
PACKAGE_SUFFIXES = ["docx", "pptx", "xlsx", "odt", "odp", "epub"]


@pytest.fixture
def read_sample(office_directory, convert_with_libreoffice):
    """A function that returns the units of a sample, after conversion unless `file_format` is "original"."""

    def read_sample_units(file_name, file_format, notes=None):
        path = office_directory / file_name
        if file_format != "original":
            path = convert_with_libreoffice(path, file_format)
        return read_units(path, notes)

    return read_sample_units


def select_cost_passages(units):
    return [unit for unit in units if unit.location["sheet"] == "Costs"]


@pytest.mark.parametrize("file_format", LETTER_FORMATS)
def test_letter_content_is_extracted(read_sample, file_format):
    units = read_sample("letter.docx", file_format)

    assert "Parental leave lasts a year." in join_texts(units)
    assert "Ferry | 12" in join_texts(units)
    assert sum(unit.text is None for unit in units) == 1


@pytest.mark.parametrize("file_format", LETTER_FORMATS_WITH_SECTIONS)
def test_letter_units_have_heading_as_section(read_sample, file_format):
    units = read_sample("letter.docx", file_format)

    assert find_text_location(units, "Parental")["section"] == "Leave"
    assert find_text_location(units, "Ferry")["section"] == "Travel"
    assert find_image_location(units)["section"] == "Travel"


@pytest.mark.parametrize("file_format", LETTER_FORMATS_WITH_SECTIONS)
def test_letter_comment_has_location(read_sample, file_format):
    units = read_sample("letter.docx", file_format)

    assert find_text_location(units, "numbat")


@pytest.mark.parametrize("file_format", LETTER_FORMATS_WITH_SECTIONS)
def test_letter_header_has_separate_section(read_sample, file_format):
    units = read_sample("letter.docx", file_format)

    assert find_text_location(units, "quokka")["section"].startswith("headers")


@pytest.mark.parametrize("file_format", PRESENTATION_FORMATS)
def test_slide_content_has_slide_number(read_sample, file_format):
    units = read_sample("deck.pptx", file_format)

    assert find_text_location(units, "Welcome") == {"page": 1}
    assert find_text_location(units, "gecko") == {"page": 1}
    assert find_text_location(units, "heron") == {"page": 3}
    assert find_image_location(units) == {"page": 3}
    assert find_text_location(units, "Mangoes") == {"page": 4}


@pytest.mark.parametrize("file_format", PRESENTATION_FORMATS)
def test_presentation_is_read_without_warnings(read_sample, file_format):
    notes = []

    read_sample("deck.pptx", file_format, notes)

    assert not notes


@pytest.mark.parametrize("file_format", WORKBOOK_FORMATS)
def test_long_sheet_is_split_without_losing_rows(read_sample, file_format):
    passages = select_cost_passages(read_sample("book.xlsx", file_format))

    assert len(passages) > 2
    assert join_texts(passages).count("part") == 300


@pytest.mark.parametrize("file_format", WORKBOOK_FORMATS)
def test_sheet_passages_start_with_header(read_sample, file_format):
    passages = select_cost_passages(read_sample("book.xlsx", file_format))

    assert passages[0].location["row"] == 3
    for text, location in passages:
        first_data_row = max(4, location["row"])
        assert text.startswith(f"Item | Price part{first_data_row} | 12480 ")


@pytest.mark.parametrize("file_format", WORKBOOK_FORMATS)
def test_cell_location_names_its_sheet(read_sample, file_format):
    units = read_sample("book.xlsx", file_format)

    assert find_text_location(units, "Zoe") == {"sheet": "Staff", "row": 1}


@pytest.mark.parametrize("file_format", WORKBOOK_FORMATS_WITH_OBJECTS)
def test_sheet_object_location_names_its_sheet(read_sample, file_format):
    units = read_sample("book.xlsx", file_format)

    assert find_image_location(units) == {"sheet": "Staff"}
    assert find_text_location(units, "stoat") == {"sheet": "Staff"}


@pytest.mark.parametrize("suffix", PACKAGE_SUFFIXES)
@pytest.mark.parametrize(
    "data",
    [b"", build_zip({"other": "x"}), build_zip({"other": "x"})[:30]],
    ids=["empty", "unrelated-zip", "truncated-zip"],
)
def test_damaged_file_raises_input_error(tmp_path, suffix, data):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(data)

    with pytest.raises(InputError, match=rf"a\.{suffix} is not a readable"):
        read_file(path)


@pytest.mark.parametrize("suffix", PACKAGE_SUFFIXES)
def test_encrypted_file_raises_password_error(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(build_zip({"META-INF/manifest.xml": "<encryption-data/>"}))

    with pytest.raises(InputError, match="needs a password"):
        read_file(path)
