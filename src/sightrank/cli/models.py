"""`sightrank fetch` and `sightrank check`."""

from typer import Exit

from sightrank.cli.model_options import ModelOptions, add_model_options
from sightrank.cli.options import Json
from sightrank.cli.output import print_json, print_line, print_table
from sightrank.cli.progress import show_progress
from sightrank.cli.streams import ExitCode
from sightrank.config import NO_ADAPTER
from sightrank.readouts.parity import ParityCheck
from sightrank.readouts.registry import CheckReport
from sightrank.reranker import Reranker
from sightrank.result import escape_controls


@add_model_options
def run_fetch(model_options: ModelOptions) -> None:
    """Download and compile every model that --effort may need, so that this machine can work offline."""
    with show_progress():
        Reranker(**model_options).fetch()
    print(f"Every model for {model_options['effort']} effort is ready.")


@add_model_options
def run_check(model_options: ModelOptions, as_json: Json = False) -> None:
    """Show which readouts work here, and compare the fast path with plain transformers. Exits with 1 on a failure."""
    # Any readout but "auto" will do. That one would raise before the report if no readout works.
    model_options.update(readout="yes-no", calibration=None, adapter=NO_ADAPTER, passes=None, none_option=False)
    with show_progress():
        report = Reranker(**model_options).check()
    if as_json:
        print_json(report.to_dict())
    else:
        _print_report(report)

    has_working_readout = any(check.works for check in report.readouts)
    if not has_working_readout or (report.paths and not report.paths.agrees):
        raise Exit(ExitCode.FAILURE)


def _print_report(report: CheckReport) -> None:
    rows = []
    for check in report.readouts:
        rows.append((check.readout, "works" if check.works else "fails", escape_controls(check.reason)))
    print_table(rows)
    model = report.model
    print_line(f"On {model.name} ({model.device}, {model.dtype}), auto uses {report.auto or 'none'}.")
    if report.paths:
        _print_parity(report.paths)


def _print_parity(parity: ParityCheck) -> None:
    verdict = "agrees" if parity.agrees else "DISAGREES"
    print(
        f"The fast path {verdict} with the plain one ({parity.reference_dtype}): "
        f"log-odds differ by up to {parity.difference:.2g}, and {parity.tolerance:g} is allowed."
    )
    print(
        f"Four pages take {parity.reference_seconds:.2f} s on the plain path and {parity.cold_seconds:.2f} s "
        f"on the fast one, where another query on them takes {parity.cached_seconds:.2f} s."
    )
