"""The benchmark scripts' imports and command lines. Their measurements are too slow for a test."""

import runpy
import sys
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
SCRIPT_PATHS = [path for path in sorted(BENCHMARK_DIRECTORY.glob("*.py")) if '"__main__"' in path.read_text()]


@pytest.mark.parametrize("script_path", SCRIPT_PATHS, ids=lambda path: path.stem)
def test_script_help_shows_command(script_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script_path.name, "--help"])
    monkeypatch.setattr(sys, "path", list(sys.path))  # some scripts append to it

    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(str(script_path), run_name="__main__")

    assert exit_info.value.code == 0
    assert f"python benchmarks/{script_path.name}" in capsys.readouterr().out


def test_peers_match_timed_systems():
    """speed.py imports peers.py only in its worker processes, and so repeats the names."""
    import peers
    import speed

    assert set(speed.PEER_NAMES) == {*peers.VLM_PEERS, *peers.SMALL_PEERS}
