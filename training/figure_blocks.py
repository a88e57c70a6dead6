"""Generators of a page's captioned blocks: charts, data tables and flow charts."""

from document_context import Block, capitalize_first
from lexicon import COLORS, DIMENSIONS, PROCESS_STAGES, get_printed_form, split_entries
from reportlab.graphics.charts.barcharts import HorizontalBarChart, VerticalBarChart
from reportlab.graphics.charts.linecharts import HorizontalLineChart
from reportlab.graphics.charts.piecharts import Pie
from reportlab.graphics.shapes import Drawing, Line, Rect, String
from reportlab.lib import colors

MIN_SLIDE_FONT_SIZE = 14
NUMBERED_CAPTION_PROBABILITY = 0.7
TIME_SERIES_PROBABILITY = 0.3
MAX_CATEGORIES = 7
MAX_TABLE_CATEGORIES = 5

CHART_CLASSES = [VerticalBarChart, VerticalBarChart, HorizontalBarChart, HorizontalLineChart, Pie]
# How questions refer to a chart, and to its marks.
CHART_TERMS = {
    VerticalBarChart: ("bar", "bars"),
    HorizontalBarChart: ("bar", "bars"),
    HorizontalLineChart: ("line", "points"),
    Pie: ("pie", "slices"),
}
DATA_QUESTIONS = [
    "What is the {measure} of {subject} for {category}?",
    "Which {dimension} has the highest {measure} in {subject}?",
    "{subject} {measure} by {dimension}",
    "How much higher is {subject} {measure} for {category} than for {other_category}?",
    "For {subject}, what percentage is the {measure} among {category}?",
    "According to the report, which has lower {measure} of {subject}, {category} or {other_category}?",
    "How many {subject} were there for {category}?",
    "What is the sum of the {measure} for {category} and {other_category} when it comes to {subject}?",
]


def generate_chart(context):
    rng = context.rng
    subject, measure = context.unused_topics.pop()
    dimension, categories = _choose_categories(context)
    category_names = [get_printed_form(category) for category in categories]

    chart_class = rng.choice(CHART_CLASSES)
    drawing = _draw_chart(context, chart_class, category_names)
    title = f"{get_printed_form(measure)} of {get_printed_form(subject)}, by {dimension}"
    caption, label = _create_caption(context, "Figure", title)

    chart_type, marks = CHART_TERMS[chart_class]
    questions = _generate_data_questions(context, subject, measure, dimension, categories)
    questions.append(
        f"What colour is {category_names[0]} in the {chart_type} chart about {context.choose_synonym(subject)}?"
    )
    if label:
        questions.append(rng.choice([f"How many {marks} are in {label}?", f"What does {label} show?"]))

    # The caption goes above or below the chart.
    return Block(rng.sample([caption, drawing], 2), questions)


def generate_data_table(context):
    rng = context.rng
    subject, measure = context.unused_topics.pop()
    dimension, categories = _choose_categories(context)
    categories = categories[:MAX_TABLE_CATEGORIES]

    row_names = [context.generate_name() for _ in range(rng.randint(3, 9))]
    rows = [["", *map(get_printed_form, categories)]]
    for row_name in row_names:
        values = [f"{rng.uniform(1, 99):.1f}" for _ in categories]
        rows.append([row_name, *values])
    caption, label = _create_caption(context, "Table", f"{get_printed_form(measure)} of {get_printed_form(subject)}")

    questions = _generate_data_questions(context, subject, measure, dimension, categories)[:2]
    measure_name = context.choose_synonym(measure)
    row_name = rng.choice(row_names)
    questions.append(f"What {measure_name} did {row_name} reach for {context.choose_synonym(categories[0])}?")
    if label:
        questions.append(rng.choice([f"How many rows does {label} have?", f"In {label}, which is best?"]))
    return Block([caption, context.create_table(rows)], questions)


def generate_flow_chart(context):
    subject, _ = context.unused_topics.pop()
    stages = context.rng.sample(PROCESS_STAGES, context.rng.randint(3, 5))
    drawing = _draw_flow_chart(context, stages)
    caption, label = _create_caption(context, "Figure", f"the process for {get_printed_form(subject)}")

    questions = [
        f"Which step follows {stages[0]} in the flow chart?",
        f"How many stages does the {context.choose_synonym(subject)} pipeline have?",
    ]
    if label:
        questions.append(f"How many boxes are drawn in {label}?")
    return Block([drawing, caption], questions)


def _create_caption(context, caption_type, title):
    """Return the caption and its label, such as "Figure 2". The label is None on slides, and at random elsewhere."""
    context.caption_counts[caption_type] += 1
    is_slide = context.font_size >= MIN_SLIDE_FONT_SIZE
    if not is_slide and context.rng.random() < NUMBERED_CAPTION_PROBABILITY:
        label = f"{caption_type} {context.caption_counts[caption_type]}"
        text = f"{label}: {title}"
    else:
        label = None
        text = capitalize_first(title)
    return context.create_paragraph(text, 1.1, bold=True), label


def _choose_categories(context):
    """Return the name of a dimension, such as "region", and its categories."""
    rng = context.rng
    dimension, entries = rng.choice(DIMENSIONS)
    if rng.random() < TIME_SERIES_PROBABILITY:
        first_year = context.year - rng.randint(3, MAX_CATEGORIES) + 1
        return "year", [str(year) for year in range(first_year, context.year + 1)]

    categories = split_entries(entries)
    if len(categories) >= MAX_CATEGORIES:
        categories = rng.sample(categories, rng.randint(3, MAX_CATEGORIES))
    return dimension, categories


def _generate_data_questions(context, subject, measure, dimension, categories):
    questions = []
    for template in context.rng.sample(DATA_QUESTIONS, 3):
        category, other_category = context.rng.sample(categories, 2)
        question = template.format(
            category=context.choose_synonym(category),
            other_category=context.choose_synonym(other_category),
            subject=context.choose_synonym(subject),
            measure=context.choose_synonym(measure),
            dimension=dimension,
        )
        questions.append(question)
    return questions


def _draw_chart(context, chart_class, category_names):
    rng = context.rng
    width = context.frame_width * rng.uniform(0.65, 1)
    height = context.font_size * rng.uniform(13, 19)
    values = [rng.randint(4, 90) for _ in category_names]
    palette = [colors.toColor(color_name) for color_name in rng.sample(COLORS, len(category_names))]

    chart = chart_class()
    if chart_class is Pie:
        _position_pie(chart, width, height)
        _populate_pie(context, chart, category_names, values, palette)
    else:
        _position_axes(chart, width, height, context.font_size)
        _populate_axes(context, chart, category_names, values, palette[0])
    return Drawing(width, height, chart)


def _position_pie(chart, width, height):
    chart.x = width / 3
    chart.y = 0.15 * height
    chart.width = 0.7 * height
    chart.height = 0.7 * height


def _populate_pie(context, chart, category_names, values, palette):
    total = sum(values)
    chart.data = values
    chart.labels = [f"{name} {100 * value // total}%" for name, value in zip(category_names, values, strict=True)]
    chart.sideLabels = True
    chart.slices.fontSize = context.font_size
    chart.slices.fontName = context.font
    for index, color in enumerate(palette):
        chart.slices[index].fillColor = color


def _position_axes(chart, width, height, font_size):
    has_names_on_left = isinstance(chart, HorizontalBarChart)
    chart.x = font_size * (7 if has_names_on_left else 3)
    chart.y = 2 * font_size
    chart.width = width - chart.x
    chart.height = height - 3 * font_size


def _populate_axes(context, chart, category_names, values, color):
    chart.data = [values]
    chart.categoryAxis.categoryNames = category_names
    chart.valueAxis.valueMin = 0

    if isinstance(chart, HorizontalLineChart):
        chart.lines[0].strokeColor = color
        chart.lineLabelFormat = "%d"
        data_labels = chart.lineLabels
    else:
        chart.bars[0].fillColor = color
        chart.barLabelFormat = context.rng.choice(["%d", "%d%%"])
        data_labels = chart.barLabels
        data_labels.nudge = context.font_size

    for labels in (data_labels, chart.categoryAxis.labels, chart.valueAxis.labels):
        labels.fontSize = 0.9 * context.font_size
        labels.fontName = context.font


def _draw_flow_chart(context, stages):
    font_size = context.font_size
    drawing = Drawing(context.frame_width, 8 * font_size)
    box_pitch = context.frame_width / len(stages)
    connector_y = 4 * font_size

    for index, stage in enumerate(stages):
        color = colors.toColor(context.rng.choice(COLORS)).clone(alpha=0.5)
        left = index * box_pitch
        center = (index + 0.4) * box_pitch
        connector_start = max(index - 0.2, 0) * box_pitch

        drawing.add(Rect(left, 2 * font_size, 0.8 * box_pitch, 4 * font_size, fillColor=color))
        drawing.add(String(center, 3.7 * font_size, stage, textAnchor="middle", fontSize=font_size))
        drawing.add(Line(connector_start, connector_y, left, connector_y))
    return drawing
