"""Computes every feature except the VLM's, which come from a readout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sightrank.documents.inputs import Content
from sightrank.encoders import tokens
from sightrank.encoders.models import CHUNK_BYTES, CrossEncoder, Encoders, ImageEncoder, TextEncoder, split_text_chunks
from sightrank.ranking.batch import CandidateBatch, CandidateRecord
from sightrank.scoring import layout, lexical
from sightrank.scoring.features import FEATURE_NAMES, Cost, FeatureSource, FeatureValues
from sightrank.scoring.usage import ModelUsage

_MAX_UNCHUNKED_BYTES = 1.25 * CHUNK_BYTES  # a text up to this length is one passage
_MAX_PASSAGE_CHARACTERS = 2 * CHUNK_BYTES


class FeatureExtractor(ABC):
    """Computes one group of features for the candidates of a batch."""

    source: ClassVar[FeatureSource]

    @property
    def names(self) -> tuple[str, ...]:
        """The features that it can compute. Some apply only to certain pairs."""
        return FEATURE_NAMES[self.source]

    @property
    def cost(self) -> Cost:
        """Whether it runs in the prefilter, or only on contenders."""
        return self.source.cost

    @abstractmethod
    def extract(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> list[FeatureValues]:
        """Return the features of each of `records`, which is not empty, for `batch.query`."""

    def count_usage(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> ModelUsage | None:
        """Return the input tokens of `records` and the query, or None if the extractor has no model."""
        return None

    def has_features(self, record: CandidateRecord) -> bool:
        """Return whether `record` already has this extractor's features."""
        return any(name in record.features.values for name in self.names)

    def add_features(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> None:
        """Extract and store the features of those of `records` that lack them."""
        pending_records = [record for record in records if not self.has_features(record)]
        if not pending_records:
            return
        for record, values in zip(pending_records, self.extract(batch, pending_records), strict=True):
            record.features = record.features.merge_values(values)


def build_extractors(encoders: Encoders) -> list[FeatureExtractor]:
    """Return the extractors that `encoders` allow, cheapest first."""
    extractors = [LexicalExtractor(encoders.text), QueryFormExtractor(), LayoutExtractor(encoders.text)]
    if encoders.text:
        extractors.append(TextSimilarityExtractor(encoders.text))
    if encoders.image:
        extractors.append(ImageSimilarityExtractor(encoders.image))
    if encoders.cross:
        extractors.append(CrossEncoderExtractor(encoders.cross, encoders.text))
    return extractors


@dataclass(frozen=True)
class LexicalExtractor(FeatureExtractor):
    """Term overlap between the query and the candidate's text."""

    source = FeatureSource.LEXICAL
    text_encoder: TextEncoder | None

    def extract(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> list[FeatureValues]:
        texts = [_select_page_text(batch, record.content, self.text_encoder) for record in records]
        return [lexical.compute_lexical_features(batch.query.text, text) for text in texts]


class QueryFormExtractor(FeatureExtractor):
    """Whether the text that is compared with an image is keywords, and whether it is English."""

    source = FeatureSource.QUERY_FORM

    def extract(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> list[FeatureValues]:
        if batch.query.images:
            return [lexical.compute_query_form_features(record.content.text) for record in records]
        return [lexical.compute_query_form_features(batch.query.text)] * len(records)


@dataclass(frozen=True)
class LayoutExtractor(FeatureExtractor):
    """Matches of page numbers, captions and headings, and the proximity of the query's terms."""

    source = FeatureSource.LAYOUT
    text_encoder: TextEncoder | None

    def extract(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> list[FeatureValues]:
        features = []
        for record in records:
            content = record.content
            text = _select_page_text(batch, content, self.text_encoder)
            page_number = content.images[0].page_number if content.images else None
            features.append(layout.compute_layout_features(batch.query.text, text, page_number))
        return features


@dataclass(frozen=True)
class TextSimilarityExtractor(FeatureExtractor):
    """Similarity with the first chunk, which usually states the topic, and with the best, which may hold the answer."""

    source = FeatureSource.TEXT_ENCODER
    encoder: TextEncoder

    def extract(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> list[FeatureValues]:
        texts = [record.content.all_text for record in records]
        embeddings = self.encoder.get_embeddings(texts, batch.embeddings.text)
        query_embedding = self.encoder.encode_query(batch.query.text)

        features = []
        for record, chunk_embeddings in zip(records, embeddings, strict=True):
            similarities = self.encoder.rescale_cosines(batch.query.text, chunk_embeddings @ query_embedding)
            max_similarity = float(similarities.max())
            # A sliced image is many pages, so any of its chunks may be the first of a page.
            opening_similarity = max_similarity if record.content.is_sliced else float(similarities[0])
            features.append({"opening_similarity": opening_similarity, "chunk_similarity": max_similarity})
        return features

    def count_usage(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> ModelUsage:
        token_count = tokens.count_text_tokens(self.encoder, batch.query, [record.content for record in records])
        return ModelUsage(self.encoder.name, self.source.value, token_count)


@dataclass(frozen=True)
class ImageSimilarityExtractor(FeatureExtractor):
    """Similarity between an image and a text, or two images. Of several images, the most similar one counts."""

    source = FeatureSource.IMAGE_ENCODER
    encoder: ImageEncoder

    def extract(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> list[FeatureValues]:
        """Return each record's features, or none if it or the query has neither pixels nor stored embeddings."""
        query = batch.query
        if not self._can_embed(query):
            return [{} for _ in records]

        contents = [record.content for record in records if self._can_embed(record.content)]
        images = [image for content in (query, *contents) for image in content.images]
        embeddings = self.encoder.get_embeddings(images, batch.embeddings.image)
        embeddings_by_digest = {image.digest: embedding for image, embedding in zip(images, embeddings, strict=True)}
        captions = [content.text for content in contents if not content.images]
        embeddings_by_caption = dict(zip(captions, self.encoder.get_caption_embeddings(captions), strict=True))

        features_by_digest = {
            content.digest: self._compare(query, content, embeddings_by_digest, embeddings_by_caption)
            for content in contents
        }
        return [features_by_digest.get(record.content.digest, {}) for record in records]

    def count_usage(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> ModelUsage:
        token_count = tokens.count_image_tokens(self.encoder, batch.query, [record.content for record in records])
        return ModelUsage(self.encoder.name, self.source.value, token_count)

    def _can_embed(self, content: Content) -> bool:
        return all(image.has_pixels or self.encoder.load_stored_embedding(image.digest) for image in content.images)

    def _compare(
        self,
        query: Content,
        candidate: Content,
        embeddings_by_digest: Mapping[str, np.ndarray],
        embeddings_by_caption: Mapping[str, np.ndarray],
    ) -> FeatureValues:
        query_embeddings = [embeddings_by_digest[image.digest] for image in query.images]
        candidate_embeddings = [embeddings_by_digest[image.digest] for image in candidate.images]
        if not candidate.images:
            cosine = _compute_max_cosine(query_embeddings, [embeddings_by_caption[candidate.text]])
            return {"picture_match": self.encoder.compute_logit(cosine)}

        features = {}
        if query.text:
            cosine = _compute_max_cosine([self.encoder.encode_query(query.text)], candidate_embeddings)
            features["picture_match"] = self.encoder.compute_logit(cosine)
        if query.images:
            features["picture_similarity"] = _compute_max_cosine(query_embeddings, candidate_embeddings)
        return features


@dataclass(frozen=True)
class CrossEncoderExtractor(FeatureExtractor):
    """The cross-encoder's score for the candidate's best passage."""

    source = FeatureSource.CROSS_ENCODER
    encoder: CrossEncoder
    text_encoder: TextEncoder | None

    def extract(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> list[FeatureValues]:
        passages = []
        for record in records:
            record.passage = _select_passage(batch, record.content.all_text, self.text_encoder)
            passages.append(record.passage)
        # Log-probabilities saturate, unlike logits: among passages that all answer, a more confident one is no better.
        logits = self.encoder.score(batch.query.text, passages)
        return [{"cross_encoder": -float(np.logaddexp(0, -logit))} for logit in logits]

    def count_usage(self, batch: CandidateBatch, records: Sequence[CandidateRecord]) -> ModelUsage:
        # A cached feature has no passage, so the start of the text approximates it.
        passages = [record.passage or record.content.all_text[:_MAX_PASSAGE_CHARACTERS] for record in records]
        token_count = tokens.count_cross_tokens(self.encoder, batch.query, passages)
        return ModelUsage(self.encoder.name, self.source.value, token_count)


def _select_page_text(batch: CandidateBatch, content: Content, text_encoder: TextEncoder | None) -> str:
    """Return the text to match. For a sliced image that is its best passage (MaxP), since length dilutes a match."""
    if content.is_sliced and text_encoder:
        return _select_passage(batch, content.all_text, text_encoder)
    return content.all_text


def _select_passage(batch: CandidateBatch, text: str, text_encoder: TextEncoder | None) -> str:
    """Return a short text whole, or else its chunk that is most similar to the query."""
    if text_encoder is None or len(text.encode()) <= _MAX_UNCHUNKED_BYTES:
        return text[:_MAX_PASSAGE_CHARACTERS]
    (chunk_embeddings,) = text_encoder.get_embeddings([text], batch.embeddings.text)
    cosines = chunk_embeddings @ text_encoder.encode_query(batch.query.text)
    return split_text_chunks(text)[int(cosines.argmax())]


def _compute_max_cosine(left: list[np.ndarray], right: list[np.ndarray]) -> float:
    cosines = np.array(left, np.float32) @ np.array(right, np.float32).T
    return float(cosines.max())
