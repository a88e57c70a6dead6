"""Reads sets in sightrank's JSON Lines layout, and in BEIR's, which differs only in its names."""

from functools import partial
from pathlib import Path

from sightrank._util.digests import hash_values
from sightrank.documents.items import ItemReader
from sightrank.documents.jsonl import parse_identifier, parse_object, read_json_lines
from sightrank.documents.source import Source
from sightrank.errors import InputError
from sightrank.evaluation.dataset import Dataset, InputLoader
from sightrank.evaluation.trec import read_qrels

_SPLIT_NAMES = ("train", "dev", "test")


def read_jsonl_dataset(directory: Path) -> Dataset:
    """Read queries.jsonl, corpus.jsonl, and qrels.txt or BEIR's qrels/test.tsv."""
    is_beir = (directory / "qrels").is_dir()
    queries_path = directory / "queries.jsonl"
    corpus_path = directory / "corpus.jsonl"
    qrels_path = directory / ("qrels/test.tsv" if is_beir else "qrels.txt")

    item_reader = ItemReader(directory)
    queries = _read_items(queries_path, item_reader)
    corpus = _read_items(corpus_path, item_reader)
    qrels = read_qrels(qrels_path)
    return Dataset(
        name=directory.resolve().name,
        revision=hash_values([Source(path).digest for path in (queries_path, corpus_path, qrels_path)]),
        queries=queries,
        corpus=corpus,
        qrels=qrels,
        metric="nDCG@10" if is_beir else "nDCG@5",
        split="test" if is_beir else _infer_split(directory),
    )


def _read_items(path: Path, item_reader: ItemReader) -> dict[str, InputLoader]:
    loaders: dict[str, InputLoader] = {}
    for location, line in read_json_lines(path):
        record = parse_object(location, line)
        item_id = parse_identifier(record.get("id", record.get("_id")), location)
        if item_id in loaders:
            raise InputError(f"{location}: the id {item_id!r} is used twice.")
        if record.get("title"):
            record["text"] = f"{record['title']} {record.get('text') or ''}"
        loaders[item_id] = partial(item_reader, record, location)
    return loaders


def _infer_split(directory: Path) -> str | None:
    parent_name = directory.resolve().parent.name
    return parent_name if parent_name in _SPLIT_NAMES else None
