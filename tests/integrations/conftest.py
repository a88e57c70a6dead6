import pytest
from samples import build_page_text, write_pdf


@pytest.fixture
def slides_path(tmp_path):
    """Three slides, of which the second is about a red bicycle. A slide costs the VLM half as much as a page."""
    return write_pdf(
        tmp_path / "a.pdf", [build_page_text(topic) for topic in ("sea", "red bicycle", "moon")], (640, 360)
    )


@pytest.fixture
def texts():
    return ["the sea", "a red bicycle", "the moon"]
