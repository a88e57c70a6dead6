"""The options and behaviour that all commands share."""

import logging
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import sightrank


@pytest.fixture
def private_file(tmp_path):
    path = tmp_path / "confidential.txt"
    path.write_text("The merger closes in spring.")
    return path


def test_version_option_prints_package_version():
    output = subprocess.check_output([sys.executable, "-m", "sightrank", "--version"], text=True)

    assert output == f"sightrank {sightrank.__version__}\n"


def test_distribution_takes_version_from_package():
    root = Path(__file__).parents[2]
    pyproject = tomllib.loads((root / "pyproject.toml").read_text())

    version_file = root / pyproject["tool"]["hatch"]["version"]["path"]

    assert f'__version__ = "{sightrank.__version__}"' in version_file.read_text()


def test_help_imports_no_model_library():
    code = (
        "import sys, sightrank.cli\n"
        "sys.argv = ['sightrank', 'rank', '--help']\n"
        "try: sightrank.cli.main()\n"
        "finally: print('loaded:', {'torch', 'transformers', 'openvino'} & set(sys.modules))"
    )

    output = subprocess.check_output([sys.executable, "-c", code], text=True)

    assert "Usage" in output
    assert "loaded: set()" in output


def test_top_level_help_imports_no_command():
    code = (
        "import sys, sightrank.cli\n"
        "sys.argv = ['sightrank', '--help']\n"
        "try: sightrank.cli.main()\n"
        "finally: print('loaded:', {'numpy', 'PIL', 'sightrank.reranker'} & set(sys.modules))"
    )

    output = subprocess.check_output([sys.executable, "-c", code], text=True)

    assert "Train an adapter." in output
    assert "loaded: set()" in output


def test_process_runs_exit_handlers_and_skips_teardown(tmp_path):
    code = (
        "import sys, tempfile, sightrank.cli\n"
        "class Model:\n"
        "    def __del__(self): print('teardown', file=sys.stderr)\n"
        "def main():\n"
        "    global model, directory\n"
        "    model, directory = Model(), tempfile.TemporaryDirectory(dir=sys.argv[1])\n"
        "    sys.exit(3)\n"
        "sightrank.cli.main = main\n"
        "sightrank.cli.run_process()"
    )

    process = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)

    assert process.returncode == 3
    assert "teardown" not in process.stderr
    assert list(tmp_path.iterdir()) == []


def test_mistyped_command_gets_suggestion(run_cli):
    result = run_cli("serch")

    assert result.exit_code == 2
    assert "'search'" in result.stderr


def test_tune_has_threads_but_no_effort(run_cli):
    help_text = run_cli("tune", "--help").stdout

    assert "--threads" in help_text
    assert "--effort" not in help_text


def test_verbose_logs_model_load_at_info_level(run_cli, private_file):
    stderr = run_cli("rank", "merger", private_file, "--encoders", "none", "-v").stderr

    assert "INFO sightrank.vlm" in stderr


@pytest.mark.parametrize("stage", ["preprocess", "score"])
def test_verbose_logs_stage_timing_at_debug_level(run_cli, private_file, stage):
    stderr = run_cli("rank", "merger", private_file, "--encoders", "none", "-v").stderr

    assert f"DEBUG sightrank.ranking.cascade: Stage {stage} took" in stderr


def test_verbose_search_logs_no_user_content(run_cli, private_file, cache_directory):
    stderr = run_cli("search", "merger date", private_file.parent, "--cache-dir", cache_directory, "-v").stderr

    log_lines = [line for line in stderr.splitlines() if " sightrank." in line]
    assert any("Stage retrieve" in line for line in log_lines)
    assert [line for line in log_lines if "merger" in line or "confidential" in line] == []


def test_command_logs_nothing_by_default(run_cli, private_file):
    run_cli("rank", "merger", private_file, "--encoders", "none", "-v")

    stderr = run_cli("rank", "merger", private_file, "--encoders", "none").stderr

    assert " sightrank." not in stderr
    assert logging.getLogger("sightrank").handlers == []
