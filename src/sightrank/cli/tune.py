"""`sightrank tune`."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sightrank.cli.model_options import ModelOptions, add_model_options, apply_default_cache_dir, format_flag
from sightrank.cli.options import Json
from sightrank.cli.output import print_first_notes, print_json, print_line, print_table
from sightrank.cli.progress import show_progress
from sightrank.config import RerankerConfig
from sightrank.errors import InputError, require_extra

_UNSUPPORTED_OPTIONS = ("server", "calibration", "vlm_depth", "passes", "none_option")

type Report = dict[str, Any]  # the fields of tuning.json


@partial(add_model_options, omitted_names=["effort"])
def run_tune(
    model_options: ModelOptions,
    sets: Annotated[list[str], Argument(metavar="SET...", help="A labelled set, or PDFs and directories of them.")],
    output_directory: Annotated[
        Path, Option("--out", help="The adapter's directory. An interrupted run resumes from it.")
    ],
    minutes: Annotated[float, Option(help="The total training time, without validation.")] = 15,
    steps: Annotated[int | None, Option(min=1, help="Train this many steps instead, which is reproducible.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32)] = 0,
    text_only: Annotated[bool, Option("--text-only", help="Train on text in place of images.")] = False,
    candidates_first: Annotated[
        bool, Option("--candidates-first", help="choice: put the candidates before the query.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train an adapter, to use with --adapter DIR."""
    if not 0 < minutes < math.inf:
        raise InputError(f"--minutes must be above 0, not {minutes}.")
    for name in _UNSUPPORTED_OPTIONS:
        if model_options[name]:
            raise InputError(f"tune doesn't take {format_flag(name)}.")
    with require_extra("lora"):
        from sightrank.tuning import training

    output_directory = Path(os.path.expanduser(output_directory))
    training_config = training.TuningConfig(minutes, steps, seed, text_only, candidates_first)
    with show_progress():
        # An adapter is trained and validated on the image prompts, which every contender gets at high effort.
        reranker_config = RerankerConfig(**apply_default_cache_dir(model_options), effort="high")
        report = training.tune_adapter(sets, output_directory, reranker_config, training_config)

    print_first_notes(report["notes"])
    if as_json:
        print_json(report)
    else:
        _print_metrics(report)
        _print_verdict(report, output_directory)


def _print_metrics(report: Report) -> None:
    training_data = "{labelled} labelled and {made} synthetic queries".format(**report["trained_on"])
    print(
        f"Trained {report['steps']} steps in {report['minutes']:.1f} minutes, on {training_data}; "
        f"step {report['best_step']} was best."
    )
    print("On {queries} held-out queries ({made} of them synthetic):".format(**report["validated_on"]))
    rows = [("", "before", "after")]
    for metric, value in report["before"].items():
        rows.append((metric, f"{value:.3f}", f"{report['after'][metric]:.3f}"))
    print_table(rows)


def _print_verdict(report: Report, output_directory: Path) -> None:
    if not report["best_step"]:
        print_line(f"No checkpoint beat the start, so {output_directory} holds what you started from.")
        return

    lower_bound, upper_bound = report["interval"]
    gain = f"The gain in {report['metric']} is {lower_bound:+.3f} to {upper_bound:+.3f} (95% interval)."
    print(f"{_describe_verdict(report)} {gain}")

    adapter_directory = output_directory
    if report["unproven"]:
        print_line(
            f"Only real questions can show that it is no worse, so {output_directory} holds the adapter that you had."
        )
        adapter_directory = output_directory / report["unproven"]
    print_line(
        f"To check the new one on your own questions: sightrank eval SET --out DIR --adapter {adapter_directory}"
    )


def _describe_verdict(report: Report) -> str:
    metric = report["metric"]
    if report["after"][metric] <= report["before"][metric]:
        return "The adapter doesn't help on these queries."
    if report["verdict"] == "better":
        return "The adapter helps."
    if report["validated_on"]["made"]:
        return "The adapter learned the synthetic queries. That doesn't show that it helps on real ones."
    return "The adapter may help, but not clearly."
