"""A PDF that exhausts or crashes its parser process fails alone."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from samples import build_page_text, write_nested_forms_pdf, write_pdf, write_slow_rendering_pdf

from sightrank import InputError, LimitError, pdf_pages
from sightrank._util import limits


def open_first_page(path):
    return pdf_pages(path)[0].content


def kill_parser_processes():
    for child in psutil.Process().children():
        if child.status() != psutil.STATUS_ZOMBIE and "sandbox_main" in " ".join(child.cmdline()):
            child.kill()


# Failures are cached by content, so each case has its own nesting depth.
@pytest.mark.parametrize(
    ("limit_name", "limit_value", "unit", "depth"),
    [("MAX_PARSER_MEMORY_BYTES", 2**26, "bytes", 14), ("MAX_PARSER_SECONDS", 0.3, "seconds", 16)],
    ids=["memory", "time"],
)
def test_search_skips_pdf_over_parser_limit(make_reranker, tmp_path, monkeypatch, limit_name, limit_value, unit, depth):
    monkeypatch.setattr(limits, limit_name, limit_value)
    write_nested_forms_pdf(tmp_path / "bomb.pdf", depth)
    write_pdf(tmp_path / "good.pdf", [build_page_text("moon")])

    result = make_reranker().search("moon", tmp_path)

    assert [hit.metadata["file"] for hit in result] == [str(tmp_path / "good.pdf")]
    assert "bomb.pdf, page 1 takes more than" in result.notes[0]
    assert unit in result.notes[0]


def test_page_with_text_is_skipped_after_render_timeout(make_reranker, tmp_path, monkeypatch):
    page = open_first_page(write_slow_rendering_pdf(tmp_path / "slow.pdf"))
    assert "volcano" in page.text
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_PARSER_SECONDS", 0.2)
        with pytest.raises(LimitError, match="seconds"):
            page.load()
    write_pdf(tmp_path / "good.pdf", [build_page_text("volcano")])

    search_result = make_reranker().search("volcano", tmp_path)
    index_result = make_reranker().index(tmp_path)

    assert len(search_result) == 1
    assert "slow.pdf, page 1 takes more than" in search_result.notes[0]
    assert "slow.pdf" in index_result.notes[0]


def test_pdfium_crash_affects_only_its_page(tmp_path):
    slow_path = write_slow_rendering_pdf(tmp_path / "slow.pdf")
    slow_path.write_bytes(slow_path.read_bytes() + b"\n")  # distinct content, because failures are cached by content
    slow_page = open_first_page(slow_path)
    good_path = write_pdf(tmp_path / "good.pdf", ["fine"])

    with ThreadPoolExecutor() as pool:
        render_future = pool.submit(slow_page.load, 2000)
        assert open_first_page(good_path).text == "fine"
        assert not render_future.done()
        while not render_future.done():
            kill_parser_processes()
            time.sleep(0.05)

    with pytest.raises(InputError, match=r"slow\.pdf, page 1 .* crashed"):
        render_future.result()
    assert open_first_page(good_path).text == "fine"
