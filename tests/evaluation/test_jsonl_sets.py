"""Sets in JSON Lines."""

import json

from samples import write_jsonl

from sightrank.evaluation.sources import open_dataset


def test_beir_layout_is_read(tmp_path):
    (tmp_path / "qrels").mkdir()
    write_jsonl(tmp_path / "corpus.jsonl", [{"_id": "d", "title": "Title", "text": "body"}])
    write_jsonl(tmp_path / "queries.jsonl", [{"_id": "1", "text": "q"}, {"_id": "2", "text": "of another split"}])
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n1\td\t2\n")

    dataset = open_dataset(str(tmp_path))

    assert dataset.judged_query_ids == ["1"]
    assert dataset.metric == "nDCG@10"
    assert dataset.corpus["d"]().text == "Title body"


def test_json_array_with_keys_in_any_case_is_read(set_directory):
    records = [{"ID": f"d{index}", "Text ": f"text {index}"} for index in range(12)]
    (set_directory / "corpus.jsonl").write_text(json.dumps(records, indent=2))

    dataset = open_dataset(str(set_directory))

    assert dataset.corpus["d3"]().text == "text 3"
