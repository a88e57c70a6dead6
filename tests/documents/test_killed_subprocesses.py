"""A killed parser or Tesseract process is a transient failure."""

import signal
import threading

import pytest
from disks import join_snippets, write_files
from samples import build_noise_image, build_page_text, write_pdf

from sightrank import InputError
from sightrank.documents import sandbox, tesseract


def kill_parsers(monkeypatch, signal_number, kill_count):
    """Send the signal to the parser's process before each of its next `kill_count` requests."""
    original_call = sandbox._Worker.call
    remaining_kills = threading.Semaphore(kill_count)

    def kill_before_call(worker, *arguments):
        if remaining_kills.acquire(blocking=False):
            worker._child.send_signal(signal_number)
            worker._child.wait()
        return original_call(worker, *arguments)

    monkeypatch.setattr(sandbox._Worker, "call", kill_before_call)


@pytest.fixture
def pdf_path(tmp_path):
    return write_pdf(tmp_path / "a.pdf", [build_page_text("moon")])


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSEGV], ids=["SIGKILL", "SIGSEGV"])
def test_parser_killed_once_is_restarted(make_indexing_reranker, pdf_path, monkeypatch, signal_number):
    kill_parsers(monkeypatch, signal_number, kill_count=1)

    result = make_indexing_reranker().search("moon", pdf_path)

    assert "moon" in join_snippets(result)


def test_parser_killed_twice_is_retried_by_next_search(make_indexing_reranker, pdf_path, monkeypatch):
    kill_parsers(monkeypatch, signal.SIGKILL, kill_count=2)

    first_result = make_indexing_reranker().search("moon", pdf_path)
    second_result = make_indexing_reranker().search("moon", pdf_path)

    assert "killed" in first_result.notes[0]
    assert "moon" in join_snippets(second_result)


def test_killed_tesseract_raises_transient_error(tmp_path, monkeypatch):
    write_files(tmp_path, {"tesseract": "#!/bin/sh\nkill -9 $$\n"})
    (tmp_path / "tesseract").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(tesseract, "list_languages", lambda: ["rus"])

    with pytest.raises(InputError, match="Tesseract was killed") as failure:
        tesseract.recognize_lines(build_noise_image(0))

    assert failure.value.is_transient
