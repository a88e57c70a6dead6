"""Reads ViDoRe V3, BEIR-style parquet and MMEB-V2's image tasks, each under its own protocol."""

from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sightrank._util.digests import hash_values
from sightrank.documents.inputs import MultimodalInput
from sightrank.errors import InputError, require_extra
from sightrank.evaluation.dataset import Dataset, InputLoader, Qrels, build_constant_loader
from sightrank.readouts.paper import PAGE_INSTRUCTION

with require_extra("benchmarks"):
    import pyarrow
    import pyarrow.parquet

type _Row = dict[str, Any]

_ROW_BATCH_SIZE = 32
_TASKS_KEYED_BY_TEXT = ("MSCOCO_i2t", "VisualNews_i2t")
_TASKS_KEYED_BY_PATH_AND_CAPTION = ("CIRR", "NIGHTS", "OVEN", "FashionIQ")
_IMAGE_PLACEHOLDER = "<|image_1|>"


def read_beir_parquet(directory: Path, name: str, split: str) -> Dataset:
    """Read the subdirectories corpus/, queries/ and qrels/. Pages are ranked as images only, as in the benchmarks."""
    # Page images are kept on disk, not in memory. The directory is deleted with the last loader that refers to it.
    image_directory = TemporaryDirectory(prefix="sightrank-")
    corpus = _read_corpus(directory / "corpus", split, image_directory)
    queries = {}
    for row in _read_rows(directory / "queries", split):
        queries[_get_row_id(row, "query_id")] = build_constant_loader(row.get("query") or row["text"])
    qrels = _read_qrels(directory / "qrels", split, queries)

    has_images = any(Path(image_directory.name).iterdir())
    corpus_schema = pyarrow.parquet.read_schema(_list_files(directory / "corpus", split)[0])
    is_vidore_v3 = "corpus_id" in corpus_schema.names
    return Dataset(
        name=name,
        revision=_compute_revision(directory),
        queries=queries,
        corpus=corpus,
        qrels=qrels,
        metric="nDCG@5" if has_images and not is_vidore_v3 else "nDCG@10",
        split=split,
        instructions=dict.fromkeys(queries, PAGE_INSTRUCTION) if has_images else {},
    )


def read_mmeb_task(directory: Path, task: str, media_directory: Path | None) -> Dataset:
    """Read an MMEB image task. Each row lists its own candidates, and the first of them is the answer."""
    if media_directory is None:
        raise InputError(f"{task} needs --media, the directory that holds MMEB-V2's unpacked images.")

    queries = {}
    corpus = {}
    qrels = {}
    instructions = {}
    pools = {}
    for row_index, row in enumerate(_read_rows(directory, "test")):
        pool = []
        for image_path, text in _list_mmeb_targets(row, task):
            candidate_id = _build_mmeb_id(task, image_path, text)
            if candidate_id not in corpus:  # a repeated path keeps its first caption
                corpus[candidate_id] = _build_mmeb_loader(text, image_path, media_directory)
            pool.append(candidate_id)

        query_id = str(row_index)
        queries[query_id] = _build_mmeb_loader(row.get("qry_text"), row.get("qry_img_path"), media_directory)
        instructions[query_id] = row["qry_inst"].replace(_IMAGE_PLACEHOLDER, "").strip()
        qrels[query_id] = {pool[0]: 1}
        pools[query_id] = sorted(set(pool))  # the original order would reveal the answer

    return Dataset(
        name=task,
        revision=_compute_revision(directory),
        queries=queries,
        corpus=corpus,
        qrels=qrels,
        metric="hit@1",
        split="test",
        instructions=instructions,
        pools=pools,
    )


def _read_corpus(directory: Path, split: str, image_directory: TemporaryDirectory[str]) -> dict[str, InputLoader]:
    corpus: dict[str, InputLoader] = {}
    for row_index, row in enumerate(_read_rows(directory, split)):
        candidate_id = _get_row_id(row, "corpus_id")
        if row.get("image"):
            _get_image_path(image_directory, row_index).write_bytes(row["image"]["bytes"])
            corpus[candidate_id] = partial(_get_image_path, image_directory, row_index)
        else:
            corpus[candidate_id] = build_constant_loader(f"{row.get('title') or ''} {row['text']}")
    return corpus


def _get_image_path(image_directory: TemporaryDirectory[str], row_index: int) -> Path:
    return Path(image_directory.name, str(row_index))


def _read_qrels(directory: Path, split: str, query_ids: Container[str]) -> Qrels:
    """Read the positive grades. A repeated pair keeps its highest, as in Qwen's evaluation."""
    qrels: Qrels = {}
    for row in _read_rows(directory, split):
        query_id = str(row["query_id"])
        if row["score"] > 0 and query_id in query_ids:
            grades = qrels.setdefault(query_id, {})
            candidate_id = str(row["corpus_id"])
            grades[candidate_id] = max(grades.get(candidate_id, 0), int(row["score"]))
    return qrels


def _get_row_id(row: _Row, column: str) -> str:
    return str(row[column] if column in row else row["_id"])


def _list_mmeb_targets(row: _Row, task: str) -> list[tuple[str, str]]:
    """Return the image path and the text of each candidate. Either may be empty."""
    texts = row.get("tgt_text") or []
    if task in _TASKS_KEYED_BY_TEXT:
        return [("", text) for text in texts]
    image_paths = row["tgt_img_path"]
    return list(zip(image_paths, texts or [""] * len(image_paths), strict=True))


def _build_mmeb_id(task: str, image_path: str, text: str) -> str:
    if task in _TASKS_KEYED_BY_TEXT:
        return text
    if task in _TASKS_KEYED_BY_PATH_AND_CAPTION:
        return image_path + ":" + text.strip('"')
    return image_path


def _build_mmeb_loader(text: str | None, image_path: str | None, media_directory: Path) -> InputLoader:
    images = [media_directory / image_path] if image_path else []
    return build_constant_loader(MultimodalInput((text or "").replace(_IMAGE_PLACEHOLDER, ""), images))


def _list_files(directory: Path, split: str) -> list[Path]:
    """Return the parquet files whose relative path contains `split`, or all of them if none does."""
    paths = sorted(directory.rglob("*.parquet"))
    if not paths:
        raise InputError(f"{directory} holds no parquet file.")
    split_paths = [path for path in paths if split in path.relative_to(directory).as_posix()]
    return split_paths or paths


def _read_rows(directory: Path, split: str) -> Iterator[_Row]:
    """Yield each row, with underscores in its column names: BEIR's corpus-id is ViDoRe V3's corpus_id."""
    for path in _list_files(directory, split):
        try:
            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(_ROW_BATCH_SIZE):
                for row in batch.to_pylist():
                    yield {column.replace("-", "_"): value for column, value in row.items()}
        except pyarrow.ArrowException as error:
            raise InputError(f"{path} is not a readable parquet file: {error}") from error


def _compute_revision(directory: Path) -> str:
    """Return the commit that names a hub snapshot's directory, or else a digest of the files' names and sizes."""
    for snapshot_directory in (directory, directory.parent):
        if snapshot_directory.parent.name == "snapshots":
            return snapshot_directory.name
    return hash_values([(path.name, path.stat().st_size) for path in sorted(directory.rglob("*.parquet"))])
