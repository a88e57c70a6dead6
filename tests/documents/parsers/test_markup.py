"""Web pages."""

import base64

import pytest
from parser_samples import IMAGE_BYTES, read_passages, read_units
from samples import build_noise_image, encode_image


@pytest.fixture(params=["utf-8", "cp1252", "utf-16"])
def page_path(request, tmp_path):
    """A page with hidden content, an inline image, and a link to an image file that must not be opened."""
    encoding = request.param
    (tmp_path / "linked.png").write_bytes(IMAGE_BYTES)
    inline_image = base64.b64encode(encode_image(build_noise_image(2, (200, 200)))).decode()
    html = (
        f'<meta charset="{encoding}"><style>p{{}}</style><script>var x</script><p hidden>unseen</p><h2>Caf&eacute;</h2>'
        "<p>Crème <b>brû</b>lée</p><p>next</p><table><tr><td>a<td>b</table><img src=linked.png><!-- aside -->"
        f'<img src="data:image/png;base64,{inline_image}">'
    )
    path = tmp_path / "a.html"
    path.write_bytes(html.encode(encoding))
    return path


def test_page_yields_only_visible_inline_content(page_path):
    assert read_units(page_path) == [
        ("Café Crème brûlée next a | b", {"section": "Café"}),
        (None, {"section": "Café"}),
    ]


def test_block_elements_become_paragraphs(page_path):
    assert "brûlée\n\nnext" in read_passages(page_path)[0]
