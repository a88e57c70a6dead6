"""`sightrank eval`."""

import os
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

from typer import Argument, Exit, Option

from sightrank.cli.model_options import ModelOptions, add_model_options
from sightrank.cli.options import Depth, Instruction, Json, Top
from sightrank.cli.output import print_first_notes, print_json, print_line, print_table
from sightrank.cli.progress import show_progress
from sightrank.cli.streams import ExitCode
from sightrank.errors import InputError
from sightrank.reranker import Reranker

type Report = dict[str, Any]  # the fields of report.json


@add_model_options
def run_eval(
    model_options: ModelOptions,
    sets: Annotated[
        list[str], Argument(metavar="SET...", help="A set's directory, a CSV of questions, or a benchmark.")
    ],
    output_directory: Annotated[
        Path, Option("--out", help="The directory for the report. An interrupted run resumes from it.")
    ],
    depth: Depth = 16,
    top: Top = None,
    no_fusion: Annotated[bool, Option("--no-fusion", help="Don't use the first stage's scores.")] = False,
    shuffle: Annotated[bool, Option("--shuffle", help="Also measure how much the candidates' order matters.")] = False,
    fit: Annotated[Path | None, Option(help="Fit a calibration to the labels, and write it to this file.")] = None,
    metric: Annotated[str | None, Option(help="The verdict's metric, such as hit@1. Default: the set's own.")] = None,
    run: Annotated[Path | None, Option(help="The first stage's run, or a directory with one for each task.")] = None,
    media: Annotated[Path | None, Option(help="The directory of MMEB-V2's images.")] = None,
    instruction: Instruction = None,
    as_json: Json = False,
) -> None:
    """Measure whether reranking beats your first stage. Writes reranked.run, report.json and report.html."""
    from sightrank.evaluation.sources import BENCHMARKS, open_dataset

    output_directory = Path(os.path.expanduser(output_directory))
    if run is not None:
        run = Path(os.path.expanduser(run))
    dataset_names = [task for name in sets for task in BENCHMARKS.get(name, [name])]
    has_several_datasets = len(dataset_names) > 1
    if has_several_datasets and (fit or (run and not run.is_dir())):
        raise InputError("--fit, and --run with a file, take one set at a time.")
    options = {
        "depth": depth,
        "top_k": top,
        "fusion": not no_fusion,
        "shuffle": shuffle,
        "metric": metric,
        "fit": fit,
        "instruction": instruction,
    }

    reports = []
    reranker = None
    for number, name in enumerate(dataset_names, start=1):
        with show_progress():
            dataset = open_dataset(name, run, media)
            dataset.validate_ids(depth)
            if reranker is None:  # only now, so that an invalid set fails before the model loads
                reranker = Reranker(**model_options)
                reranker.components.store.memory_budget.reduce()
            directory = output_directory / f"{number}-{dataset.name}" if has_several_datasets else output_directory
            report = reranker.evaluate(dataset, directory, **options)
        print_first_notes(report.pop("notes"))
        if as_json:
            print_json(report)
        else:
            _print_report(report, directory)
        reports.append(report)

    if has_several_datasets and not as_json:
        _print_mean(reports)
    if any(report["failures"] for report in reports):
        raise Exit(ExitCode.PARTIAL_FAILURE)


def _print_report(report: Report, directory: Path) -> None:
    metric = report["metric"]
    print_line(f"{report['set']}: {report['queries']} queries, depth {report['depth']}, {report['readout']}")
    _print_metrics(report)
    print("{seconds_per_query:.2f} s and {tokens_per_query:.0f} tokens a query; {failures} failed.".format(**report))

    shuffle = report["shuffle"]
    if shuffle:
        shuffled_value = shuffle["metrics"][metric]
        print(f"Shuffled: {shuffle['winner_changed']:.0%} of winners changed; {metric} {shuffled_value:.3f}.")
    fit = report["fit"]
    if fit:
        print(f"Fitted: {metric} {fit['cross_validated'][metric]:.3f}, cross-validated in {fit['folds']} folds.")

    print_line(f"Report: {directory / 'report.html'}")
    print(f"Verdict on {metric}: {report['verdict']}")


def _print_metrics(report: Report) -> None:
    rows = [["", "first stage", "reranked", "best possible", "gain", "95% interval"]]
    for metric, gain in report["gain"].items():
        values = [f"{report[system][metric]:.3f}" for system in ("first_stage", "reranked", "best_possible")]
        lower_bound, upper_bound = report["interval"][metric]
        rows.append([metric, *values, f"{gain:+.3f}", f"{lower_bound:+.3f} to {upper_bound:+.3f}"])
    print_table(rows)


def _print_mean(reports: list[Report]) -> None:
    before = mean(report["first_stage"][report["metric"]] for report in reports)
    after = mean(report["reranked"][report["metric"]] for report in reports)
    print(f"Mean of {len(reports)} sets, each on its own metric: {before:.4f} before, {after:.4f} after.")
