"""Write the annual report of a fictional botanic garden, as a sample PDF.

python examples/sample_report.py FILE
"""

import sys
import textwrap

from reportlab.pdfgen.canvas import Canvas

# In points, from the page's bottom left corner.
PAGE_WIDTH = 595
PAGE_HEIGHT = 842
LEFT_MARGIN = 60
TITLE_Y = 750
PARAGRAPH_Y = 705
LINE_HEIGHT = 22
PAGE_NUMBER_Y = 50
CHART_X = 160
CHART_Y = 540
BAR_PITCH = 62
BAR_HEIGHT = 40
MAX_BAR_WIDTH = 300

MAX_LINE_CHARACTERS = 66
BAR_COLOR = (0.2, 0.5, 0.35)
TEXT_COLOR = (0, 0, 0)

# Each page's title, its paragraph, and its bar chart's values by label.
PAGES = [
    (
        "The year in brief",
        "The garden opened a new fern house, finished the lake path and replanted the rose walk. This report covers "
        "attendance, water, the seed bank, admission, volunteers, finances and our plans.",
        {},
    ),
    (
        "Water use",
        "Rain tanks now supply most of the glasshouses. Mains water fell for the third year, although the summer was "
        "dry. The chart shows thousands of litres by source.",
        {"Rain tanks": 410, "Lake": 260, "Mains": 120},
    ),
    (
        "Visitors by month",
        "Attendance peaked in the school holidays. The chart shows the number of visitors who came through the gates "
        "in each of the warm months, in thousands.",
        {"May": 31, "June": 42, "July": 58, "August": 54, "September": 27},
    ),
    (
        "The seed bank",
        "Seeds are dried and kept at minus twenty degrees. We test each batch for germination every ten years. The "
        "chart shows the species held, by habitat.",
        {"Meadow": 640, "Woodland": 480, "Alpine": 210, "Coast": 150},
    ),
    (
        "Admission prices",
        "Prices stayed as they were. A family ticket admits two adults and up to three children for the whole day. "
        "The chart shows each price in euros.",
        {"Child": 4, "Student": 7, "Adult": 11, "Family": 26},
    ),
    (
        "Volunteers",
        "Volunteers weed the borders, lead tours and label the herbarium sheets. Training takes place each spring. "
        "The chart shows the hours that they gave, by task.",
        {"Weeding": 5200, "Tours": 1900, "Herbarium": 1400},
    ),
    (
        "Where the money went",
        "Wages remain the largest expense, and heating rose with the price of gas. Reserves would cover five months. "
        "The chart shows spending in thousands of euros.",
        {"Wages": 880, "Heating": 240, "Plants": 130, "Repairs": 95},
    ),
    (
        "Plans for next year",
        "We will put solar panels on the potting sheds, dig a pond for newts and build a ramp to the alpine terrace. "
        "Work starts in February and should end before the autumn.",
        {},
    ),
]


def draw_text(canvas, title, paragraph):
    canvas.setFont("Helvetica-Bold", 30)
    canvas.drawString(LEFT_MARGIN, TITLE_Y, title)

    canvas.setFont("Helvetica", 15)
    for index, line in enumerate(textwrap.wrap(paragraph, MAX_LINE_CHARACTERS)):
        canvas.drawString(LEFT_MARGIN, PARAGRAPH_Y - LINE_HEIGHT * index, line)


def draw_bar_chart(canvas, values_by_label):
    for index, (label, value) in enumerate(values_by_label.items()):
        bar_y = CHART_Y - BAR_PITCH * index
        bar_width = MAX_BAR_WIDTH * value / max(values_by_label.values())

        text_y = bar_y + 14
        canvas.drawString(LEFT_MARGIN, text_y, label)
        canvas.drawString(CHART_X + 10 + bar_width, text_y, str(value))

        canvas.setFillColorRGB(*BAR_COLOR)
        canvas.rect(CHART_X, bar_y, bar_width, BAR_HEIGHT, stroke=0, fill=1)
        canvas.setFillColorRGB(*TEXT_COLOR)


def write_report(path):
    """Write the report as a PDF at `path`, and return `path`."""
    canvas = Canvas(str(path), pagesize=(PAGE_WIDTH, PAGE_HEIGHT))
    for page_number, (title, paragraph, values_by_label) in enumerate(PAGES, 1):
        draw_text(canvas, title, paragraph)
        draw_bar_chart(canvas, values_by_label)
        canvas.drawCentredString(PAGE_WIDTH // 2, PAGE_NUMBER_Y, str(page_number))
        canvas.showPage()
    canvas.save()
    return path


if __name__ == "__main__":
    write_report(sys.argv[1])
