"""The models and token counts in an evaluation's report."""

import json

from samples import write_dataset

from sightrank.encoders.selection import DEFAULT_ENCODERS


def test_report_on_texts_credits_encoders(default_reranker, tmp_path):
    report = default_reranker.evaluate(write_dataset(tmp_path / "set", 6), tmp_path / "report", depth=4)

    html = (tmp_path / "report/report.html").read_text()
    assert "SmolVLM" not in html
    assert DEFAULT_ENCODERS["text"] in html
    assert DEFAULT_ENCODERS["cross"] in html
    assert report["tokens_per_query"] > 0


def test_journal_without_usage_gives_same_token_counts(reranker, tmp_path):
    dataset = write_dataset(tmp_path / "set", 6)
    output_directory = tmp_path / "report"
    expected_models = reranker.evaluate(dataset, output_directory, depth=4)["models"]

    (journal_path,) = output_directory.glob("journal-*")
    entries = [json.loads(line) for line in journal_path.read_text().strip().splitlines()]
    for entry in entries:
        del entry["usage"]
    journal_path.write_text("\n".join(map(json.dumps, entries)))

    assert reranker.evaluate(dataset, output_directory, depth=4)["models"] == expected_models
