"""Counts the input tokens of a request. They come from the tokenizer alone, so the cache doesn't change them."""

from collections.abc import Sequence

from sightrank.documents.inputs import Content
from sightrank.encoders.models import CrossEncoder, ImageEncoder, TextEncoder


def count_text_tokens(encoder: TextEncoder, query: Content, candidates: Sequence[Content]) -> int:
    """Count the tokens of the query and of every chunk of the candidates."""
    inputs = [encoder.build_query_input(query.text)]
    for candidate in candidates:
        inputs += encoder.build_document_inputs(candidate.all_text)
    return encoder.count_tokens(inputs)


def count_image_tokens(encoder: ImageEncoder, query: Content, candidates: Sequence[Content]) -> int:
    """Count a token for each image patch, plus the tokens of the texts that are compared with an image."""
    captions = [candidate.text for candidate in candidates if not candidate.images]
    if query.text and any(candidate.images for candidate in candidates):
        captions.append(query.text)
    caption_inputs = [encoder.build_query_input(caption) for caption in captions]
    image_count = sum(len(content.images) for content in (query, *candidates))
    return encoder.count_tokens(caption_inputs) + image_count * encoder.tokens_per_image


def count_cross_tokens(encoder: CrossEncoder, query: Content, passages: Sequence[str]) -> int:
    """Count the tokens of every pair of the query and a passage."""
    return encoder.count_tokens(encoder.build_pair_inputs(query.text, passages))
