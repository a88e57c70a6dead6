"""Progress lines outside a terminal."""

from types import SimpleNamespace

import pytest

from sightrank._util.progress import report_progress
from sightrank.cli import progress


@pytest.mark.parametrize("resumed_steps", [[30], range(31)], ids=["as tune", "as eval"])
def test_remaining_time_excludes_resumed_steps(resumed_steps, monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))

    with progress.show_progress():
        for step in resumed_steps:
            report_progress("Training", step, 100)
        now = 30
        report_progress("Training", 30, 100)
        now = 60
        report_progress("Training", 32, 100)

    assert capsys.readouterr().err.splitlines() == ["Training 30/100", "Training 32/100 (about 34 min left)"]
