"""The terms and sentence templates of the generated documents.

An entry is "printed form" or "printed form/synonym". A page shows the printed form, and a question uses either.
"""


def split_entries(text):
    return [entry.strip() for entry in text.split(",")]


def get_printed_form(entry):
    return entry.split("/")[0]


# For each field, the subjects that its documents compare, and the measures that they compare them by.
FIELDS = {
    "transport": (
        "buses, trams, ferries, bicycles/bikes, taxis/cabs, freight trains, airports, motorways/highways, car parks, "
        "electric cars/EVs, night services, rural routes, tunnels, bridges, scooters, school runs",
        "passenger numbers/riders, average delay/lateness, fare revenue/ticket income, fuel use/fuel consumption, "
        "accidents/crashes, journey time/trip duration, "
        "fleet size/number of vehicles, maintenance cost/repair spending",
    ),
    "health": (
        "clinics, hospitals, pharmacies, nurses, surgeons, diabetes, asthma, influenza/flu, vaccines, dental care, "
        "maternity wards, ambulances, mental health, cancer screening, allergies, home visits",
        "waiting time/wait, admissions/patients admitted, recovery rate/share who recover, mortality/death rate, "
        "bed occupancy/beds in use, treatment cost/price of care, infections/cases, prescriptions/drugs prescribed",
    ),
    "energy": (
        "solar power, wind farms, coal, natural gas, nuclear plants, hydropower/dams, batteries, heat pumps, biomass, "
        "the national grid, street lighting, insulation, crude oil, geothermal wells, smart meters, hydrogen",
        "installed capacity/megawatts, emissions/carbon output, "
        "unit price/tariff, outages/power cuts, demand/consumption, "
        "subsidies/state support, efficiency/conversion rate, investment/capital spent",
    ),
    "education": (
        "primary schools, universities, apprenticeships, libraries, mathematics/maths, foreign languages, teachers, "
        "scholarships, online courses, laboratories, dormitories/student housing, exchange students, music, chemistry",
        "enrolment/number of students, pass rate/share who pass, "
        "tuition fees/cost of study, class size/pupils per class, "
        "dropouts/students who leave, test scores/marks, "
        "teaching hours/examples, graduate salaries/pay after graduation",
    ),
    "media": (
        "television/TV, radio, newspapers, podcasts, smartphones/mobile phones, tablets, social networks/social media, "
        "video games, streaming, search engines, email, messaging apps, online shopping/e-commerce, cinema, broadband",
        "daily users/people who use it each day, time spent/hours, "
        "advertising spend/ad budget, subscriptions/subscribers, "
        "market share/share of the market, downloads/installs, annual growth/CAGR, click rate/clicks, trust/confidence",
    ),
    "farming": (
        "wheat, rice, maize/corn, coffee, dairy cattle/cows, poultry/chickens, "
        "orchards, fisheries, forests, irrigation, "
        "fertiliser, vineyards, greenhouses, soybeans, sheep, beekeeping, wetlands, cotton",
        "yield per hectare/harvest, exports/sales abroad, planted area/acreage, water use/water consumption, "
        "farm income/earnings, rainfall/precipitation, losses to pests/pest damage, wholesale price/market price",
    ),
    "society": (
        "immigration, taxation/taxes, the police, the courts, pensions/retirement, housing, religion, trade unions, "
        "local government, elections/voting, the armed forces/the military, childcare, climate change, volunteering",
        "approval/favourable views, concern/worry, turnout/participation, "
        "public spending/budget, complaints/grievances, "
        "satisfaction/share who are satisfied, awareness/share who have heard of it, opposition/share who oppose it",
    ),
    "computing": (
        "translation, question answering/QA, summarisation, image retrieval, speech recognition, code generation, "
        "logical reasoning, entity linking, object detection, sentiment analysis, parsing, dialogue, fact checking",
        "accuracy/score, error rate/errors, F1/F-measure, latency/inference time, training examples/data set size, "
        "parameters/model size, recall/coverage, memory use/memory footprint, human rating/annotators' judgement",
    ),
    "industry": (
        "steel, textiles, cement, packaging, furniture, warehouses, hotels, restaurants, insurance, construction, "
        "mining, shipbuilding, toys, cosmetics, supermarkets/grocery stores, semiconductors/chips, tourism, printing",
        "headcount/number of employees, output/production, orders/bookings, defects/faulty units, wages/pay, "
        "floor space/square metres, injuries/accidents at work, stock levels/inventory, delivery time/lead time",
    ),
}
MONTHS = "January, February, March, April, May, June, July, August, September, October"
# Dimensions, each with the categories that charts and tables group their values by.
DIMENSIONS = [
    ("age", "18-29/young adults, 30-49, 50-64, 65+/seniors"),
    ("gender", "Men/males, Women/females"),
    ("region", "North, South, East, West, Central, Coastal, Islands"),
    ("country", "Brazil, Canada, China, Egypt, France, Germany, India, Japan, Kenya, Mexico, Spain, Vietnam"),
    ("income", "Low income/poor households, Middle income, High income/rich households"),
    ("schooling", "No diploma, High school, Some college, Graduates/people with a degree"),
    ("place", "Urban/cities, Suburban/suburbs, Rural/the countryside"),
    ("quarter", "Q1/the first quarter, Q2/the second quarter, Q3/the third quarter, Q4/the fourth quarter"),
    ("month", MONTHS),
]
SENTENCES = split_entries(
    "The {measure} of {subject} changed little during the period under review, "
    "Several respondents linked {subject} to the {measure} of {other_subject}, "
    "It remains unclear whether {other_subject} had any effect on {measure}, "
    "We return to the {measure} of {subject} in a later section, "
    "Compared with {other_subject} the case of {subject} has received far less attention, "
    "{organization} expects that {measure} will depend on how {subject} and {other_subject} develop, "
    "These findings agree with earlier work on {subject} and should be read with care, "
    "A number of factors may explain the difference in {measure} between {subject} and {other_subject}, "
    "In {year} the board asked for a fuller account of {subject}, "
    "Neither {subject} nor {other_subject} was covered by the previous method, "
    "Any estimate of {measure} rests on assumptions that may prove wrong, "
    "Among {category} views of {subject} are more divided than they once were, "
    "The definition of {measure} was revised in {year} to include {other_subject}, "
    "This pattern holds for {category} as well as for the population as a whole, "
    "Further details are given in the notes that accompany this document, "
    "Management believes that its approach to {subject} is reasonable in the circumstances"
)
# A sentence, and the questions that it answers, separated by "|".
FACTS = [
    (
        "{entity} was founded in {year} in the town of {town}",
        "When was {entity} established?|Where did {entity} start?",
    ),
    (
        "The work on {subject} is led by the {entity} office",
        "Who is in charge of {subject}?|Which office leads on {subject}?",
    ),
    ("Applications for {subject} must arrive by {date}", "What is the deadline to apply for {subject}?"),
    (
        "The survey of {subject} interviewed {number} adults by telephone",
        "What was the sample size of the {subject} survey?",
    ),
    ("A fine of ${number} applies to breaches of the rules on {subject}", "What is the penalty concerning {subject}?"),
    ("We define {entity} as the {measure} of {subject} in a year", "What does {entity} mean?|How is {entity} defined?"),
    ("The {entity} site covers {number} square miles", "How large is the area of {entity}?"),
    ("The main cause of the fall in {subject} was a shortage of staff", "Why did {subject} decline?"),
    ("{entity} was bought for ${number} million in {year}", "How much was paid to acquire {entity}?"),
    (
        "The committee on {subject} met {small_number} times during the year",
        "How many meetings were held about {subject}?",
    ),
    ("The contract with {entity} runs for {small_number} years", "How long does the {entity} agreement last?"),
    ("The {entity} data set has {number} examples for evaluation", "How many test examples are in {entity}?"),
]
# For each type of financial statement, its possible titles and its line items.
STATEMENTS = {
    "income": (
        "Consolidated Statements of Operations, Consolidated Income Statement, Statements of Earnings, Profit and Loss",
        "Revenues/sales, Cost of revenues/cost of goods sold, Gross profit, Marketing/selling expense, "
        "Research and development/R&D expense, General and administrative/overhead, Operating income/operating profit, "
        "Interest expense, Other income, Income before taxes/pre-tax profit, Provision for income taxes/tax expense, "
        "Net income/net profit, Basic earnings per share/EPS, Diluted earnings per share, Weighted average shares",
    ),
    "balance": (
        "Consolidated Balance Sheets, Statement of Financial Position, Balance Sheet",
        "Cash and cash equivalents/cash, Short-term investments, "
        "Accounts receivable/receivables, Inventories/inventory, "
        "Total current assets, Property and equipment/fixed assets, Goodwill, Total assets, Accounts payable/payables, "
        "Accrued expenses, Deferred revenue, Total current liabilities, Long-term debt/borrowings, Total liabilities, "
        "Common stock, Retained earnings, Total stockholders' equity/shareholder equity",
    ),
    "cash": (
        "Consolidated Statements of Cash Flows, Cash Flow Statement",
        "Net income, Depreciation and amortization/depreciation, Stock-based compensation, Deferred taxes, "
        "Net cash from operating activities/operating cash flow, "
        "Purchases of property/capital expenditure, Acquisitions, "
        "Net cash used in investing activities, Proceeds from debt, Dividends paid/dividends, "
        "Repurchases of stock/buybacks, Net cash from financing activities, Cash at end of year",
    ),
}
# Financial ratios, keyed by the types of statement that they are computed from.
RATIOS = {
    "income": "gross margin, operating margin, net profit margin, "
    "effective tax rate, interest coverage, revenue growth, pre-tax margin, EBIT, COGS margin, R&D intensity",
    "balance": "current ratio, quick ratio, working capital, debt to equity ratio, debt to total assets, cash ratio, "
    "liquidity, book value, leverage, net debt, equity multiplier, tangible net worth",
    "cash": "free cash flow, cash spent on investing, change in cash, FCF, total payout to shareholders",
    "income balance": "return on assets, return on equity, asset turnover, "
    "inventory turnover, days payable outstanding, "
    "sales to working capital, return on capital employed, receivables turnover, ROA, ROE, days sales outstanding, "
    "fixed asset turnover, cash conversion cycle, capital intensity",
    "income cash": "EBITDA, dividend payout ratio, capital expenditure to sales, retention ratio, FCF conversion",
    "balance cash": "operating cash flow ratio, cash flow to debt ratio, cash return on assets",
}
DEVICES = split_entries(
    "camera, router, printer, headset, oven, thermostat, projector, tablet, washing machine, speaker, drone"
)
TASKS = split_entries(
    "Charging the battery/recharge it, "
    "Pairing over Bluetooth/connect it to a phone, Restoring factory settings/reset it, "
    "Updating the firmware/install new software, "
    "Cleaning the filter/wash the filter, Setting an alarm/set a wake-up time, "
    "Changing the language/switch language, "
    "Adjusting the volume/make it louder, Taking a screenshot/capture the screen, "
    "Joining a wireless network/connect to Wi-Fi, "
    "Locking the controls/turn on the child lock, Inserting a memory card, "
    "Mounting on a wall/hang it up, Saving power/extend battery life, Deleting files/remove recordings, "
    "Setting a password/protect it with a PIN, Replacing the lamp/change the bulb, Sharing photos/send pictures"
)
DEVICE_PARTS = split_entries(
    "power button, status light, USB port, menu key, lens, microphone, dial, cover, stand, sensor, display, strap, "
    "antenna, tray, cable, switch, hinge, vent"
)
SPECIFICATIONS = split_entries(
    "Weight/mass, Dimensions/size, Battery capacity, Operating temperature/temperature range, Input voltage, "
    "Resolution/pixels, Storage/memory, Warranty/guarantee period, Range/maximum distance, Noise level/loudness"
)
PROCESS_STAGES = split_entries(
    "Plan, Collect, Filter, Encode, Review, Approve, Test, Deliver, Monitor, Train, Decode, Verify, Archive, Publish, "
    "Design, Sample, Merge, Audit"
)
COLORS = split_entries("red, blue, green, orange, purple, grey, brown, pink, teal, gold")
# Most questions get no suffix.
QUESTION_SUFFIXES = [
    *[""] * 8,
    " Answer with a number.",
    " Round to two decimal places.",
    " Give the answer as a list.",
    " Write an integer.",
    " Reply briefly.",
]
