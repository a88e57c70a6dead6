"""Applies `vlm_depth`, which limits the contenders of any readout by the default prefilter."""

from collections.abc import Sequence
from dataclasses import replace

from sightrank.documents.inputs import Content, RerankCandidate
from sightrank.encoders.models import Encoders, PrecomputedEmbeddings
from sightrank.ranking.batch import CandidateBatch, CandidateRecord
from sightrank.ranking.prefilter import Prefilter
from sightrank.ranking.preprocessing import Preprocessor
from sightrank.scoring.features import DEPTH_LIMIT_LOGIT
from sightrank.text.normalization import TextForm


class DepthLimiter:
    """Limits the contenders to `vlm_depth`, by the default prefilter, whatever the readout is."""

    def __init__(self, vlm_depth: int, preprocessor: Preprocessor, encoders: Encoders) -> None:
        self._vlm_depth = vlm_depth
        self._preprocessor = replace(preprocessor, text_form=TextForm.PARAGRAPHS, extracts_image_text=True)
        self._prefilter = Prefilter.from_defaults(encoders)

    def limit_contenders(self, batch: CandidateBatch) -> None:
        """Clear `is_contender` on the records beyond `vlm_depth`, and give them the logit that orders them."""
        if len(batch.records) <= self._vlm_depth:
            return
        prefilter_batch = self._build_prefilter_batch(batch)
        self._prefilter.extract_features(prefilter_batch)
        prefilter_logits = self._prefilter.compute_logits(prefilter_batch)

        logits = {}
        for record, prefilter_record in zip(batch.records, prefilter_batch.records, strict=True):
            # A handle from release 0.2.0 may have no cheap features, and gets even odds.
            logits[record] = prefilter_logits.get(prefilter_record, 0.0)
        ranked_records = sorted(logits, key=lambda record: -logits[record])
        for record in ranked_records[self._vlm_depth :]:
            record.is_contender = False
            record.features = record.features.merge_values({DEPTH_LIMIT_LOGIT: logits[record]})

    def prepare(self, contents: Sequence[Content], embeddings: PrecomputedEmbeddings) -> None:
        """Compute and cache the OCR and embeddings that `limit_contenders` would need."""
        normalized_contents = [self._preprocessor.load_content(content, "") for content in contents]
        self._prefilter.prepare(list(map(self._preprocessor.add_image_text, normalized_contents)), embeddings)

    def _build_prefilter_batch(self, batch: CandidateBatch) -> CandidateBatch:
        """Return `batch` in the form that the default prefilter reads, with the features that still hold."""
        query = self._preprocessor.load_content(batch.query, "the query")
        candidates = [RerankCandidate(str(record.input_index), record.content) for record in batch.records]
        contents = self._preprocessor.load_candidates(candidates)

        records = []
        for record, content in zip(batch.records, contents, strict=True):
            is_same_pair = query.digest == batch.query.digest and content.digest == record.content.digest
            features = record.features if record.features.values else record.cached_features
            records.append(CandidateRecord(content, record.input_index, features if is_same_pair else None))
        return CandidateBatch(query, records, embeddings=batch.embeddings, first_stage=batch.first_stage)
