"""Generators of a page's text blocks: prose, lists, financial statements, instructions and front matter."""

from document_context import Block
from lexicon import DEVICE_PARTS, FACTS, SPECIFICATIONS, STATEMENTS, get_printed_form, split_entries

LIST_HEADINGS = ["Risks", "Goals", "Strengths", "Lessons", "Recommendations", "Benefits", "Limitations"]
STEP_OPENINGS = ["Press the", "Hold down the", "Open the", "Turn the", "Check the", "Tap the"]
FINANCIAL_QUESTIONS = [
    "What was {company}'s {metric} in {year}?",
    "what is the {metric} of {company} for FY{year}?",
    "Work out {metric} for fiscal year {year}.",
]
COMMENTARY_SENTENCES = [
    "Changes in {item} in fiscal {year} were primarily due to {other_item}.",
    "{company} reviews its {item} each year, as a percentage of {other_item}.",
    "Our {item} may vary with interest rates, sales and {other_item}.",
    "We record {item} at cost, net of any return or allowance, in the year ended {year}.",
]
COVER_QUESTIONS = [
    "What is the date of this document?",
    "Who wrote this report?",
    "What is the title on the cover?",
    "When was it published?",
    "Which organisation are the authors from?",
]


def generate_prose(context):
    """Generate a paragraph that answers no question."""
    sentences = context.generate_sentences(context.rng.randint(4, 8))
    return Block([context.create_paragraph(" ".join(sentences))])


def generate_fact(context):
    """Generate a paragraph in which one sentence answers a question."""
    rng = context.rng
    fact_template, question_templates = rng.choice(FACTS)
    values = context.generate_template_values()

    sentences = context.generate_sentences(rng.randint(1, 5))
    sentences.insert(rng.randint(0, len(sentences)), fact_template.format(**values) + ".")

    question = rng.choice(question_templates.split("|")).format(**values)
    return Block([context.create_paragraph(" ".join(sentences))], [question])


def generate_bullet_list(context):
    rng = context.rng
    subject, _ = context.unused_topics.pop()
    list_heading = rng.choice(LIST_HEADINGS)

    heading = context.create_paragraph(f"{list_heading}: {get_printed_form(subject)}", 1.3, bold=True)
    sentences = context.generate_sentences(rng.randint(3, 5))
    bullets = [context.create_paragraph(f"• {sentence}") for sentence in sentences]

    template = rng.choice(["How many {items} are listed for {subject}?", "What are the {items} of {subject}?"])
    question = template.format(items=list_heading.lower(), subject=context.choose_synonym(subject))
    return Block([heading, *bullets], [question])


def generate_statement(context, statement_type):
    """Generate a financial statement. `statement_type` is a key of STATEMENTS."""
    rng = context.rng
    titles, line_items = map(split_entries, STATEMENTS[statement_type])

    years = [str(context.year - offset) for offset in range(rng.randint(2, 3))]
    rows = [["", *years]]
    for line_item in line_items:
        amounts = [f"{rng.randint(20, 90000):,}" for _ in years]
        rows.append([get_printed_form(line_item), *amounts])

    is_upper_case = rng.choice([True, False])
    title = rng.choice(titles)
    flowables = [
        context.create_paragraph(f"{context.organization} Inc.", 1.1, bold=True, centered=True),
        context.create_paragraph(title.upper() if is_upper_case else title, 1.2, bold=True, centered=True),
        context.create_paragraph("(in millions, except per share data)", centered=True),
        context.create_table(rows),
    ]

    metrics = rng.sample(line_items, 5)
    questions = [generate_financial_question(context, context.choose_synonym(metric).lower()) for metric in metrics]
    return Block(flowables, questions)


def generate_financial_question(context, metric):
    template = context.rng.choice(FINANCIAL_QUESTIONS)
    return template.format(metric=metric, company=context.organization, year=context.year)


def generate_commentary(context):
    """Generate a hard negative: management's discussion, which names the statements' line items without amounts."""
    item_names = []
    for _, line_items in STATEMENTS.values():
        item_names += [get_printed_form(line_item).lower() for line_item in split_entries(line_items)]

    sentences = []
    for _ in range(6):
        template = context.rng.choice(COMMENTARY_SENTENCES)
        item, other_item = context.rng.sample(item_names, 2)
        sentences.append(
            template.format(item=item, other_item=other_item, year=context.year, company=context.organization)
        )
    return Block([context.create_paragraph(" ".join(sentences))])


def generate_procedure(context, task):
    """Generate a manual's numbered steps for an entry of TASKS."""
    rng = context.rng
    flowables = [context.create_paragraph(get_printed_form(task), 1.4, bold=True)]
    for step_number in range(1, rng.randint(4, 7)):
        action = f"{rng.choice(STEP_OPENINGS)} {rng.choice(DEVICE_PARTS)}"
        step = f"{step_number}. {action}, then wait for the {rng.choice(DEVICE_PARTS)}."
        flowables.append(context.create_paragraph(step))

    goal = task.split("/")[-1].lower()
    detail_question = rng.choice([f"How many steps are needed to {goal}?", f"Which button is used to {goal}?"])
    return Block(flowables, [f"How do I {goal}?", detail_question])


def generate_specifications(context, device):
    rows = [["Item", "Value"]]
    for specification in SPECIFICATIONS:
        rows.append([get_printed_form(specification), str(context.rng.randint(2, 900))])

    questions = [
        f"What is the {context.choose_synonym(specification).lower()} of the {device}?"
        for specification in context.rng.sample(SPECIFICATIONS, 3)
    ]
    heading = context.create_paragraph("Specifications", 1.4, bold=True)
    return Block([heading, context.create_table(rows)], questions)


def generate_cover(context, title):
    byline = f"Prepared by the {context.generate_name()} Institute for {context.organization}"
    flowables = [
        context.create_paragraph(title, 2.4, bold=True, centered=True),
        context.create_paragraph(byline, 1.2, centered=True),
        context.create_paragraph(context.generate_date(), 1.2, centered=True),
    ]
    return Block(flowables, context.rng.sample(COVER_QUESTIONS, 2))


def generate_table_of_contents(context):
    rows = [["Chapter", "Page"]]
    topics = context.rng.sample(context.unused_topics, 12)
    for chapter_number, (subject, measure) in enumerate(topics, 1):
        title = f"{get_printed_form(measure)} of {get_printed_form(subject)}".capitalize()
        rows.append([f"{chapter_number}. {title} {'.' * 30}", str(2 * chapter_number)])

    heading = context.create_paragraph(context.rng.choice(["Contents", "TABLE OF CONTENTS"]), 1.6, bold=True)
    questions = ["How many chapters does the document have?", "What is the last section in the table of contents?"]
    return Block([heading, context.create_table(rows)], questions)


def generate_contact_details(context):
    rng = context.rng
    domain = f"{context.organization.lower()}.example"
    lines = [
        f"{rng.randint(1, 400)} {context.generate_name()} Street, {context.generate_name()}",
        f"Tel. 555-01{rng.randint(10, 99)}",
        f"info@{domain}",
        f"www.{domain}",
    ]
    heading = context.create_paragraph("Contact us", 1.3, bold=True)

    details = rng.sample(["phone number", "email address", "website", "postal address"], 2)
    questions = [f"What is the {detail} of {context.organization}?" for detail in details]
    return Block([heading, *map(context.create_paragraph, lines)], questions)
