"""The benchmarks that come as parquet files."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from samples import build_noise_image, encode_image, write_jsonl

from sightrank import InputError
from sightrank.documents.inputs import parse_content
from sightrank.evaluation.sources import BENCHMARKS, open_dataset

PREDICTIONS = [
    {"prediction": [1, 0, 2], "label": [0, 1], "rel_scores": [2, 1]},
    {"prediction": [2, 0, 1], "label": [2]},
]
parametrize_page_tasks = pytest.mark.parametrize(
    ("task", "separator", "split", "expected_metric"),
    [
        ("vidore_v3_hr", "_", "test", "nDCG@10"),
        ("ViDoRe_docvqa", "-", "test", "nDCG@5"),
        ("VisRAG_PlotQA", "-", "train", "nDCG@5"),
    ],
)


def write_parquet(directory, rows, split="test"):
    directory.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), directory / f"{split}-00000-of-00001.parquet")


@pytest.fixture
def task_directory(tmp_path, task, separator, split):
    """A task with three pages and two queries. `separator` is the one in its id columns' names."""
    corpus_column = f"corpus{separator}id"
    query_column = f"query{separator}id"
    pages = [
        {
            corpus_column: index,
            "image": {"bytes": encode_image(build_noise_image(index)), "path": None},
            "markdown": "leak",
        }
        for index in range(3)
    ]
    queries = [{query_column: query_id, "query": "red" * query_id, "language": "english"} for query_id in (7, 1)]
    qrels = [
        {query_column: query_id, corpus_column: page_id, "score": grade}
        for query_id, page_id, grade in [(7, 0, 2), (7, 1, 1), (7, 2, 0), (1, 2, 1)]
    ]

    directory = tmp_path / task
    write_parquet(directory / "corpus", pages, split)
    write_parquet(directory / "queries", queries, split)
    write_parquet(directory / "qrels", qrels, split)
    return directory


@parametrize_page_tasks
def test_page_task_follows_its_protocol(run_eval, readout_requests, task_directory, tmp_path, task, expected_metric):
    write_jsonl(tmp_path / f"{task}_pred.jsonl", PREDICTIONS)
    ndcg_with_linear_gains = (1 + 2 / np.log2(3)) / (2 + 1 / np.log2(3))

    report = run_eval(task_directory, "--run", tmp_path, "--encoders", "none")

    assert report["metric"] == expected_metric
    assert report["per_query"]["7"]["first_stage"] == pytest.approx(ndcg_with_linear_gains)
    assert readout_requests[0].instruction == "Find a document image that matches the given query."


@parametrize_page_tasks
def test_predictions_in_another_order_are_rejected(task_directory, tmp_path, expected_metric):
    predictions_path = write_jsonl(tmp_path / "swapped.jsonl", PREDICTIONS[::-1])

    with pytest.raises(InputError, match="another order"):
        open_dataset(str(task_directory), predictions_path)


@pytest.mark.parametrize(
    ("task", "answer_id", "expected_image_count"),
    [("MSCOCO_i2t", '"zero"', 0), ("WebQA", "0.png", 1), ("CIRR", "0.png:zero", 1)],
)
def test_mmeb_task_follows_its_protocol(tmp_path, task, answer_id, expected_image_count):
    build_noise_image(0).save(tmp_path / "0.png")
    row = {
        "qry_inst": "<|image_1|>\nFind it.",
        "qry_text": "q",
        "qry_img_path": "0.png",
        "tgt_inst": "unused",
        "tgt_text": ['"zero"', "one"],
        "tgt_img_path": ["0.png", "1.png"],
    }
    write_parquet(tmp_path / task, [row])

    dataset = open_dataset(str(tmp_path / task), media_directory=tmp_path)

    assert dataset.qrels == {"0": {answer_id: 1}}
    assert dataset.instructions == {"0": "Find it."}
    assert dataset.metric == "hit@1"
    assert len(parse_content(dataset.corpus[answer_id](), "").images) == expected_image_count


def test_benchmarks_have_their_published_task_counts():
    assert [len(tasks) for tasks in BENCHMARKS.values()] == [8, 12, 24]


def test_ties_do_not_leak_mmeb_answer_order(run_eval, tmp_path):
    captions = [f"caption {index}" for index in range(12)]
    rows = [{"qry_inst": "", "qry_text": "zzz", "tgt_text": captions[index:] + captions[:index]} for index in range(12)]
    write_parquet(tmp_path / "MSCOCO_i2t", rows)

    report = run_eval(tmp_path / "MSCOCO_i2t", "--media", tmp_path, "--depth", 2)

    assert report["first_stage"]["hit@1"] == pytest.approx(1 / 12)
    assert report["reranked"]["hit@1"] == report["first_stage"]["hit@1"]
