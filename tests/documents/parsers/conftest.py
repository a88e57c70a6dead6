import fcntl
import io
import os
import shutil
import subprocess

import docx
import openpyxl
import pptx
import pytest
from parser_samples import BLANK_SLIDE_LAYOUT, IMAGE_BYTES
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from samples import build_noise_image, encode_image

TITLE_SLIDE_LAYOUT = 5
SHAPE_BOUNDS = (0, 0, 10**6, 10**6)


def write_letter(path):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "quokka"
    document.add_heading("Leave")
    paragraph = document.add_paragraph("Parental leave lasts a year.")
    document.add_comment(paragraph.runs, "numbat")

    document.add_heading("Travel")
    table = document.add_table(1, 2)
    table.cell(0, 0).text = "Ferry"
    table.cell(0, 1).text = "12"
    document.add_picture(io.BytesIO(IMAGE_BYTES))
    document.save(path)


def write_presentation(path):
    """Write four slides. The second is empty, the third has an icon, and the fourth repeats the third's image."""
    presentation = pptx.Presentation()
    blank_layout = presentation.slide_layouts[BLANK_SLIDE_LAYOUT]
    title_slide = presentation.slides.add_slide(presentation.slide_layouts[TITLE_SLIDE_LAYOUT])
    title_slide.shapes.title.text = "Welcome"
    title_slide.notes_slide.notes_text_frame.text = "gecko"
    presentation.slides.add_slide(blank_layout)

    image_slide = presentation.slides.add_slide(blank_layout)
    image_slide.shapes.add_group_shape().shapes.add_textbox(*SHAPE_BOUNDS).text_frame.text = "heron"
    image_slide.shapes.add_picture(io.BytesIO(IMAGE_BYTES), 0, 0)
    image_slide.shapes.add_picture(io.BytesIO(encode_image(build_noise_image(1, (20, 20)))), 0, 0)

    chart_data = CategoryChartData()
    chart_data.categories = ["East", "West"]
    chart_data.add_series("Mangoes", (1, 2))
    chart_slide = presentation.slides.add_slide(blank_layout)
    chart_slide.shapes.add_picture(io.BytesIO(IMAGE_BYTES), 0, 0)
    chart_slide.shapes.add_chart(XL_CHART_TYPE.PIE, *SHAPE_BOUNDS, chart_data)
    presentation.save(path)


def write_workbook(path):
    workbook = openpyxl.Workbook()
    costs_sheet = workbook.active
    costs_sheet.title = "Costs"
    costs_sheet["B3"] = "Item"
    costs_sheet["C3"] = "Price"
    for row_number in range(4, 304):
        costs_sheet.cell(row_number, 2, f"part{row_number}")
        costs_sheet.cell(row_number, 3, 12480)

    staff_sheet = workbook.create_sheet("Staff")
    staff_sheet["A1"] = "Zoe"
    staff_sheet["A1"].comment = openpyxl.comments.Comment("stoat", "A")
    staff_sheet.add_image(openpyxl.drawing.image.Image(io.BytesIO(IMAGE_BYTES)), "C3")
    workbook.create_sheet("Empty")
    workbook.save(path)


@pytest.fixture(scope="session")
def office_directory(tmp_path_factory):
    """A directory with letter.docx, deck.pptx and book.xlsx."""
    directory = tmp_path_factory.mktemp("office")
    write_letter(directory / "letter.docx")
    write_presentation(directory / "deck.pptx")
    write_workbook(directory / "book.xlsx")
    return directory


@pytest.fixture(scope="session")
def convert_with_libreoffice(tmp_path_factory):
    """A function that converts a file to a suffix. Each file name is converted once per session, across workers."""
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent
    output_directory = run_directory / "libreoffice"
    output_directory.mkdir(exist_ok=True)
    command = ["soffice", f"-env:UserInstallation={(output_directory / 'profile').as_uri()}", "--headless"]

    def convert_file(path, suffix):
        if not shutil.which("soffice"):
            pytest.skip("needs LibreOffice")

        output_path = output_directory / f"{path.stem}.{suffix}"
        with (output_directory / "lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)  # only one process at a time can use the profile
            if not output_path.exists():
                arguments = ["--convert-to", suffix, "--outdir", output_directory, path]
                subprocess.run([*command, *arguments], check=True, capture_output=True)
        return output_path

    return convert_file
