"""The random subject and style of one generated document, which all of its blocks share."""

from dataclasses import dataclass, field

from lexicon import DIMENSIONS, FIELDS, MONTHS, SENTENCES, get_printed_form, split_entries
from reportlab.lib import colors
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import Paragraph, Table

FONT_FAMILIES = [("Helvetica", "Helvetica-Bold"), ("Times-Roman", "Times-Bold")]
HEADING_COLORS = ["black", "black", "navy", "darkgreen", "maroon"]
TOPIC_COUNT = 60
CROSS_REFERENCE_PROBABILITY = 0.4
STRIPED_TABLE_PROBABILITY = 0.4


@dataclass
class Block:
    """A part of a page: ReportLab flowables, and the questions that they answer."""

    flowables: list
    questions: list[str] = field(default_factory=list)


def capitalize_first(text):
    """Upper-case the first character, without lower-casing the rest as `str.capitalize` does."""
    return text[0].upper() + text[1:]


class DocumentContext:
    """One document's subject, style and random number generator.

    All output follows from the order of the calls to `rng`, so reordering them changes the set for a seed.
    """

    def __init__(self, rng, field_name, font_size, frame_width):
        self.rng = rng
        self.field_name = field_name
        self.font_size = font_size
        self.frame_width = frame_width

        self.organization = self.generate_name()
        self.year = rng.randint(2005, 2024)
        self.font, self.bold_font = rng.choice(FONT_FAMILIES)
        self.heading_color = colors.toColor(rng.choice(HEADING_COLORS))
        self.caption_counts = {"Figure": 0, "Table": 0}

        self.subjects, self.measures = map(split_entries, FIELDS[field_name])
        topics = [(subject, measure) for subject in self.subjects for measure in self.measures]
        # Each block pops its topic, so that no other page answers its questions.
        self.unused_topics = rng.sample(topics, TOPIC_COUNT)

    def generate_name(self):
        """Generate a pronounceable proper noun."""
        syllable_count = self.rng.randint(2, 3)
        syllables = [self.rng.choice("bdfgklmnprstvz") + self.rng.choice("aeiou") for _ in range(syllable_count)]
        suffix = self.rng.choice(["", "n", "r", "x", "l"])
        return ("".join(syllables) + suffix).capitalize()

    def generate_date(self):
        month = self.rng.choice(split_entries(MONTHS))
        day = self.rng.randint(1, 28)
        return f"{month} {day}, {self.year}"

    def choose_synonym(self, entry):
        """Choose either form of a "printed form/synonym" entry, for use in a question."""
        return self.rng.choice(entry.split("/"))

    def generate_template_values(self):
        """Generate a value for each placeholder in SENTENCES and FACTS."""
        rng = self.rng
        return {
            "subject": get_printed_form(rng.choice(self.subjects)),
            "other_subject": get_printed_form(rng.choice(self.subjects)),
            "measure": get_printed_form(rng.choice(self.measures)),
            "category": self._choose_category(),
            "organization": self.organization,
            "entity": self.generate_name(),
            "town": self.generate_name(),
            "date": self.generate_date(),
            "year": self.year - rng.randrange(9),
            "number": f"{rng.randint(90, 9000):,}",
            "small_number": rng.randint(2, 12),
        }

    def _choose_category(self):
        _, categories = self.rng.choice(DIMENSIONS)
        return get_printed_form(self.rng.choice(split_entries(categories)))

    def generate_sentences(self, count):
        """Generate hard negatives: sentences that name the topics of tables and charts, but answer no question."""
        sentences = []
        for _ in range(count):
            template = self.rng.choice(SENTENCES)
            sentences.append(template.format(**self.generate_template_values()))

        if self.rng.random() < CROSS_REFERENCE_PROBABILITY:
            caption_type = self.rng.choice(list(self.caption_counts))
            sentences[-1] += f" (see {caption_type} {self.rng.randint(1, 6)})"
        return [capitalize_first(sentence) + "." for sentence in sentences]

    def create_paragraph(self, text, scale=1.0, *, bold=False, centered=False):
        """Create a paragraph at `scale` times the document's font size."""
        font_size = self.font_size * scale
        style = ParagraphStyle(
            "",
            fontName=self.bold_font if bold else self.font,
            fontSize=font_size,
            textColor=self.heading_color if bold else colors.black,
            leading=1.25 * font_size,
            spaceAfter=0.7 * font_size,
            alignment=centered,
        )
        return Paragraph(text.replace("&", "&amp;"), style)

    def create_table(self, rows):
        """Create a table in a random style. `rows[0]` is its header."""
        style = self._choose_table_style()
        column_widths = self._choose_column_widths(len(rows[0]))
        row_height = self.font_size * self.rng.uniform(1.6, 2.1)
        return Table(rows, column_widths, style=style, rowHeights=row_height, spaceAfter=self.font_size)

    def _choose_table_style(self):
        all_cells = ((0, 0), (-1, -1))
        header_cells = ((0, 0), (-1, 0))
        value_cells = ((1, 0), (-1, -1))

        border = self.rng.choice([("GRID", *all_cells), ("LINEBELOW", *header_cells)])
        style = [
            (*border, 0.5, colors.grey),
            ("FONT", *all_cells, self.font, self.font_size),
            ("FONT", *header_cells, self.bold_font, self.font_size),
            ("ALIGN", *value_cells, "RIGHT"),
        ]
        if self.rng.random() < STRIPED_TABLE_PROBABILITY:
            style.append(("ROWBACKGROUNDS", *all_cells, [colors.lightblue, colors.white]))
        return style

    def _choose_column_widths(self, column_count):
        """Choose widths that fill the frame or, one time in three, None, which fits the columns to their content."""
        value_column_count = column_count - 1
        value_width = min(self.frame_width / (column_count + 2), 12 * self.font_size)
        label_width = self.frame_width - value_width * value_column_count
        full_widths = [label_width] + [value_width] * value_column_count
        return self.rng.choice([None, full_widths, full_widths])
