"""`search` and `rank` on a pseudo-terminal: the first order, its replacement, and the default of --wait."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from samples import build_page_text, write_pdf

from sightrank.search.service import SearchService

pty = pytest.importorskip("pty")

TITLE = "First results."
ROW_COUNT = 12
COLUMN_COUNT = 60
CURSOR_UP = "\x1b[1A"
ERASE_LINE = "\x1b[2K"
ESCAPE_PATTERN = r"\x1b\[[0-9;?]*[a-zA-Z]"


def render_screen(output):
    """Return the lines that `output` leaves on a terminal and in its scrollback. The cursor can't enter the latter."""
    lines = [""]
    cursor_row = 0
    for token in re.split(f"({ESCAPE_PATTERN}|\r|\n)", output):
        if token == "\n":
            cursor_row += 1
            lines += [""] * (cursor_row + 1 - len(lines))
        elif token == CURSOR_UP:
            cursor_row = max(cursor_row - 1, len(lines) - ROW_COUNT, 0)
        elif token == ERASE_LINE:
            lines[cursor_row] = ""
        elif not token.startswith(("\x1b", "\r")):
            lines[cursor_row] += token
    return [line for line in lines if line]


def read_until_closed(descriptor):
    data = b""
    with suppress(OSError):  # Linux raises EIO when the other end is closed
        while chunk := os.read(descriptor, 65536):
            data += chunk
    os.close(descriptor)
    return data.decode()


@pytest.fixture
def run_in_terminal(run_cli, monkeypatch):
    """A function that runs a command with `stream_names` on a pseudo-terminal, and returns what that received."""
    for name, value in {"TERM": "xterm", "LINES": ROW_COUNT, "COLUMNS": COLUMN_COUNT, "NO_COLOR": 1}.items():
        monkeypatch.setenv(name, str(value))

    def run_command(*arguments, stream_names=("stdout", "stderr")):
        master_descriptor, slave_descriptor = pty.openpty()
        with ThreadPoolExecutor(1) as pool:
            output_future = pool.submit(read_until_closed, master_descriptor)
            with open(slave_descriptor, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
                for name in stream_names:
                    patch.setattr(sys, name, terminal)
                exit_code = run_cli(*arguments).exit_code
        assert exit_code == 0, output_future.result()
        return output_future.result()

    return run_command


@pytest.fixture(scope="module")
def pdf_path(tmp_path_factory):
    """A PDF with more pages than the terminal has rows."""
    pages = [build_page_text(f"topic{index}") for index in range(ROW_COUNT + 1)]
    return write_pdf(tmp_path_factory.mktemp("terminal") / "a.pdf", pages, (640, 360))


@pytest.fixture(scope="module")
def arguments_by_command(pdf_path, tmp_path_factory):
    options = ["topic3", pdf_path, "--encoders", "none", "--cache-dir", tmp_path_factory.mktemp("terminal_cache")]
    return {command: [command, *options] for command in ("search", "rank")}


@pytest.mark.parametrize("stream_names", [("stdout", "stderr"), ("stdout",)], ids="+".join)
@pytest.mark.parametrize("command", ["search", "rank"])
def test_final_order_replaces_first_order(run_cli, run_in_terminal, arguments_by_command, command, stream_names):
    pipe_result = run_cli(*arguments_by_command[command])
    expected_text = "".join(getattr(pipe_result, name) for name in stream_names)

    output = run_in_terminal(*arguments_by_command[command], stream_names=stream_names)

    first_frame = render_screen(output[output.index(TITLE) :].partition(ERASE_LINE)[0])
    assert first_frame[2].split()[3] == "4"  # the page of the first hit
    assert max(map(len, first_frame)) <= COLUMN_COUNT
    assert render_screen(output) == expected_text.splitlines()


@pytest.mark.parametrize("command", ["search", "rank"])
def test_json_in_terminal_has_no_first_order(run_in_terminal, arguments_by_command, command):
    output = run_in_terminal(*arguments_by_command[command], "--json", "--top", 1, stream_names=["stdout"])

    assert len(json.loads(output)["hits"]) == 1


def test_pipe_gets_no_first_order_beside_terminal(run_in_terminal, arguments_by_command):
    assert TITLE not in run_in_terminal(*arguments_by_command["search"], "--top", 1, stream_names=["stderr"])


@pytest.mark.parametrize("options", [["--effort", "low"], ["--readout", "yes-no"]], ids=["low effort", "paper readout"])
def test_rank_has_no_first_order_without_two_efforts(run_in_terminal, arguments_by_command, options):
    output = run_in_terminal(*arguments_by_command["rank"], "--depth", 2, *options)

    assert TITLE not in output
    assert "a.pdf" in output


@pytest.mark.parametrize(
    ("stream_name", "flags", "expected_wait"),
    [("stdout", [], False), ("stdout", ["--wait"], True), ("stderr", [], True), ("stderr", ["--no-wait"], False)],
    ids=["terminal", "terminal with --wait", "pipe", "pipe with --no-wait"],
)
def test_search_waits_by_default_only_in_pipe(
    run_in_terminal, arguments_by_command, monkeypatch, stream_name, flags, expected_wait
):
    requests = []
    search = SearchService.search

    def record_request(service, request):
        requests.append(request)
        return search(service, request)

    monkeypatch.setattr(SearchService, "search", record_request)

    run_in_terminal(*arguments_by_command["search"], "--effort", "low", *flags, stream_names=[stream_name])

    assert [request.wait for request in requests] == [expected_wait]
