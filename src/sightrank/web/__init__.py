"""The HTML templates and static assets: evaluation reports, search results, and the server's pages."""

from collections.abc import Callable
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sightrank.documents.files import format_file_location
from sightrank.documents.inputs import RerankCandidate, parse_content
from sightrank.documents.lazy_image import build_thumbnail_url
from sightrank.errors import InputError
from sightrank.result import Hit, RerankResult
from sightrank.text.snippets import split_at_matches

# The files that the search page loads.
ASSET_MEDIA_TYPES = {
    "page.css": "text/css",
    "page.js": "text/javascript",
    "client.js": "text/javascript",
    "files.js": "text/javascript",
    "viewer.js": "text/javascript",
}

_MAX_CARD_CHARACTERS = 2000  # the length of a full passage
_MAX_CARD_IMAGES = 2
_THUMBNAIL_MAX_SIDE = 480
_HIT_IMAGE_MAX_SIDE = 1400
_TEMPLATES = Environment(loader=PackageLoader("sightrank", "web"), autoescape=True, undefined=StrictUndefined)


def render_template(template: str, **values: object) -> str:
    """Render the Jinja template with that file name, escaping `values` as HTML."""
    return _TEMPLATES.get_template(template).render(values)


def read_asset(name: str) -> bytes:
    """Read a static file of this package."""
    return (resources.files("sightrank.web") / name).read_bytes()


def build_card(name: str, load_input: Callable[[], object], max_side: int = _THUMBNAIL_MAX_SIDE) -> dict[str, Any]:
    """Build the template variables that display a query or a candidate.

    Args:
        name: The card's title.
        load_input: Returns the query or the candidate's content.
        max_side: The longest side of each image, in pixels.

    Returns:
        `name`, `text`, and `images` as data URLs. If the input can't be read, `text` is the error message.
    """
    try:
        content = parse_content(load_input(), name)
        images = [build_thumbnail_url(image, max_side) for image in content.images[:_MAX_CARD_IMAGES]]
    except InputError as error:
        return {"name": name, "text": str(error), "images": []}

    text = content.text
    if len(text) > _MAX_CARD_CHARACTERS:
        text = f"{text[:_MAX_CARD_CHARACTERS]} […]"
    return {"name": name, "text": text, "images": images}


def render_search_page(query: str, result: RerankResult, hits: list[Hit]) -> str:
    """Render a search's hits as a self-contained HTML page.

    Args:
        query: The text whose terms are highlighted.
        result: The result of `Reranker.search`.
        hits: The hits of `result` to display.

    Returns:
        The HTML, with its images embedded.
    """
    cards = [_build_hit_card(query, hit, result.candidates[hit.index]) for hit in hits]
    return render_template("search.html", query=query, cards=cards, notes=result.notes)


def _build_hit_card(query: str, hit: Hit, candidate: RerankCandidate) -> dict[str, Any]:
    metadata = hit.metadata or {}
    title = format_file_location(metadata)
    if metadata["page"]:
        title += f", page {metadata['page']}"

    content_card = build_card(title, lambda: candidate.content, _HIT_IMAGE_MAX_SIDE)
    return content_card | {"hit": hit, "snippet": split_at_matches(query, hit.snippet)}
