"""The tasks of the public benchmarks, and their repositories on the hub."""

MMEB_IMAGE_TASKS = (
    "MSCOCO_i2t",
    "VisualNews_i2t",
    "VisDial",
    "MSCOCO_t2i",
    "VisualNews_t2i",
    "WebQA",
    "EDIS",
    "Wiki-SS-NQ",
    "CIRR",
    "NIGHTS",
    "OVEN",
    "FashionIQ",
)

MMEB_VISDOC_REPOSITORIES = {
    **{
        f"ViDoRe_{name}": f"vidore/{name}_test_subsampled_beir" for name in ("arxivqa", "docvqa", "infovqa", "tabfquad")
    },
    **{f"ViDoRe_{name}": f"vidore/{name}_test_beir" for name in ("tatdqa", "shiftproject")},
    **{
        f"ViDoRe_syntheticDocQA_{name}": f"vidore/syntheticDocQA_{name}_test_beir"
        for name in ("artificial_intelligence", "energy", "government_reports", "healthcare_industry")
    },
    "ViDoRe_esg_reports_human_labeled_v2": "vidore/esg_reports_human_labeled_v2",
    **{
        f"ViDoRe_{name}_v2_multilingual": f"vidore/{name}_v2"
        for name in ("biomedical_lectures", "economics_reports", "esg_reports")
    },
    **{
        f"VisRAG_{name}": f"openbmb/VisRAG-Ret-Test-{name}"
        for name in ("ArxivQA", "ChartQA", "MP-DocVQA", "SlideVQA", "InfoVQA", "PlotQA")
    },
    "ViDoSeek-doc": "VLM2Vec/ViDoSeek",
    "ViDoSeek-page": "VLM2Vec/ViDoSeek-page-fixed",
    "MMLongBench-doc": "VLM2Vec/MMLongBench-doc",
    "MMLongBench-page": "VLM2Vec/MMLongBench-page-fixed",
}

_VIDORE_V3_DOMAINS = (
    "computer_science",
    "energy",
    "finance_en",
    "finance_fr",
    "hr",
    "industrial",
    "pharmaceuticals",
    "physics",
)
VIDORE_V3_REPOSITORIES = {f"vidore_v3_{domain}": f"vidore/vidore_v3_{domain}" for domain in _VIDORE_V3_DOMAINS}

REPOSITORIES_BY_TASK = {
    **VIDORE_V3_REPOSITORIES,
    **MMEB_VISDOC_REPOSITORIES,
    **dict.fromkeys(MMEB_IMAGE_TASKS, "ziyjiang/MMEB_Test_Instruct"),
}
