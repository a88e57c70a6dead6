"""Resolves the SET argument: a directory, a CSV of questions, a benchmark task or a data set on the hub."""

import os
from pathlib import Path

from sightrank._util.hub import download_snapshot
from sightrank.documents.formats import find_format, get_suffix
from sightrank.documents.jsonl import parse_object, read_lines
from sightrank.errors import InputError
from sightrank.evaluation.benchmark_tasks import (
    MMEB_IMAGE_TASKS,
    MMEB_VISDOC_REPOSITORIES,
    REPOSITORIES_BY_TASK,
    VIDORE_V3_REPOSITORIES,
)
from sightrank.evaluation.dataset import Dataset, Run
from sightrank.evaluation.jsonl import read_jsonl_dataset
from sightrank.evaluation.questions import read_questions
from sightrank.evaluation.trec import read_run, unescape_run_ids

BENCHMARKS = {
    "vidore-v3": list(VIDORE_V3_REPOSITORIES),
    "mmeb-image": list(MMEB_IMAGE_TASKS),
    "mmeb-visdoc": list(MMEB_VISDOC_REPOSITORIES),
}
_HUB_PREFIX = "hf:"


def open_dataset(name: str, run_path: Path | None = None, media_directory: Path | None = None) -> Dataset:
    """Open a labelled set, with its first-stage run if there is one.

    Args:
        name: A directory, a CSV of questions, a benchmark task, or "hf:OWNER/NAME".
        run_path: The first stage's run, or a directory with one for each task. The default is the set's
            first_stage.run.
        media_directory: The directory of MMEB-V2's images.

    Raises:
        InputError: The set or the run is missing or malformed.
    """
    path = _expand_user(name)
    if media_directory is not None:
        media_directory = _expand_user(media_directory)
    dataset = _read_dataset(name, path, media_directory)

    if run_path is None:
        run_path = _find_default_run(path)
    else:
        run_path = _resolve_run_path(_expand_user(run_path), dataset.name)
    if run_path is not None:
        dataset.run = _read_first_stage_run(run_path, dataset)
    return dataset


def is_labelled_set(path: Path) -> bool:
    """Return whether `path` holds labels, and not only documents."""
    if path.is_file():
        return find_format(path) is None or get_suffix(path) in (".csv", ".tsv", ".txt")
    if (path / "corpus.jsonl").exists() or (path / "qrels").exists():
        return True
    return _find_questions_file(path) is not None or path.name in MMEB_IMAGE_TASKS


def _expand_user(path: str | Path) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this doesn't raise for an unknown user."""
    return Path(os.path.expanduser(path))


def _read_dataset(name: str, path: Path, media_directory: Path | None) -> Dataset:
    if path.is_file():
        return read_questions(path)
    if (path / "corpus.jsonl").exists():
        return read_jsonl_dataset(path)
    if questions_path := _find_questions_file(path):
        return read_questions(questions_path)
    if path.is_dir():
        return _read_parquet_dataset(path, path.resolve().name, media_directory)
    if name in REPOSITORIES_BY_TASK or name.startswith(_HUB_PREFIX):
        task = name.split("/")[-1]
        repository = REPOSITORIES_BY_TASK.get(name, name.removeprefix(_HUB_PREFIX))
        return _read_parquet_dataset(_download_task(repository, task), task, media_directory)
    raise InputError(f"{name} is not a directory, a CSV file, hf:OWNER/NAME, a task or one of {', '.join(BENCHMARKS)}.")


def _find_questions_file(directory: Path) -> Path | None:
    return min((path for path in directory.glob("*") if path.name.lower() == "questions.csv"), default=None)


def _download_task(repository: str, task: str) -> Path:
    is_mmeb_task = task in MMEB_IMAGE_TASKS
    subdirectories = [task] if is_mmeb_task else ["corpus", "queries", "qrels"]
    patterns = [f"{subdirectory}/*.parquet" for subdirectory in subdirectories]
    try:
        directory = download_snapshot(repository, repo_type="dataset", allow_patterns=patterns)
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{repository} can't be downloaded: {reason}") from error
    return directory / task if is_mmeb_task else directory


def _read_parquet_dataset(directory: Path, name: str, media_directory: Path | None) -> Dataset:
    is_mmeb_task = name in MMEB_IMAGE_TASKS
    if not is_mmeb_task and not (directory / "corpus").is_dir():
        raise InputError(
            f"{directory} has no corpus.jsonl, questions.csv or corpus/, and isn't named after an MMEB task."
        )
    # Imported on demand, since pyarrow is an extra.
    from sightrank.evaluation.parquet import read_beir_parquet, read_mmeb_task

    try:
        if is_mmeb_task:
            return read_mmeb_task(directory, name, media_directory)
        return read_beir_parquet(directory, name, split="train" if name.startswith("VisRAG") else "test")
    except KeyError as error:
        raise InputError(f"{name} has no column {error}.") from error


def _find_default_run(dataset_path: Path) -> Path | None:
    if not dataset_path.exists():
        return None
    directory = dataset_path if dataset_path.is_dir() else dataset_path.parent
    run_path = directory / "first_stage.run"
    return run_path if run_path.exists() else None


def _resolve_run_path(run_path: Path, dataset_name: str) -> Path:
    """Return `run_path`, or for a directory its file for `dataset_name`."""
    if not run_path.is_dir():
        return run_path
    predictions_path = run_path / f"{dataset_name}_pred.jsonl"
    return predictions_path if predictions_path.exists() else run_path / f"{dataset_name}.run"


def _read_first_stage_run(path: Path, dataset: Dataset) -> Run:
    if path.suffix == ".jsonl":
        return _read_mmeb_predictions(path, dataset)
    return unescape_run_ids(read_run(path), dataset)


def _read_mmeb_predictions(path: Path, dataset: Dataset) -> Run:
    """Read MMEB's rankings, which lack query ids and scores. Their labels verify that they are in the set's order."""
    records = [(location, parse_object(location, line)) for location, line in read_lines(path)]
    query_ids = list(dataset.queries) if len(records) == len(dataset.queries) else dataset.judged_query_ids
    if len(records) != len(query_ids):
        raise InputError(f"{path} has {len(records)} lines, and {dataset.name} has {len(query_ids)} queries.")

    run = {}
    for query_id, (location, record) in zip(query_ids, records, strict=True):
        if not isinstance(record.get("prediction"), list) or not isinstance(record.get("label"), list):
            raise InputError(f'{location} needs the lists "prediction" and "label".')
        label_ids = set(map(str, record["label"]))
        if not label_ids.issuperset(dataset.qrels.get(query_id, {})):
            raise InputError(
                f"{location}: its labels are not those of query {query_id}, so the lines are in another order."
            )
        candidate_ids = dict.fromkeys(map(str, record["prediction"]))
        run[query_id] = [(candidate_id, -float(rank)) for rank, candidate_id in enumerate(candidate_ids)]
    return run
