"""Decides where the VLM can change the top of a list at medium effort, and what it reads there."""

import math
from collections.abc import Mapping

from sightrank.documents.inputs import Content
from sightrank.ranking.batch import CandidateRecord
from sightrank.scoring.features import FeatureSource
from sightrank.scoring.layout import compute_table_row_share
from sightrank.scoring.weights import Weights

# A candidate's order is open if it is at least this probable, relative to the prefilter's best.
_MIN_OPEN_PROBABILITY_RATIO = 0.2
_MAX_OPEN_COUNT = 4
_MAX_VISUAL_PAGE_WORDS = 120
_MIN_TABLE_ROW_SHARE = 0.15


def select_open_records(logits: Mapping[CandidateRecord, float]) -> list[CandidateRecord]:
    """Return the records that are close enough to the best of `logits` for the VLM to overturn their order."""
    ranked_records = sorted(logits, key=lambda record: -logits[record])
    if not ranked_records:
        return []
    min_logit = logits[ranked_records[0]] + math.log(_MIN_OPEN_PROBABILITY_RATIO)
    return [record for record in ranked_records[:_MAX_OPEN_COUNT] if logits[record] >= min_logit]


def select_vlm_input(weights: Weights, content: Content) -> FeatureSource:
    """Return whether the VLM reads an excerpt of `content`, or sees all of it. `weights` must have a refinement."""
    if FeatureSource.VLM_EXCERPT not in weights.refinement:
        return FeatureSource.VLM
    if FeatureSource.VLM in weights.refinement and _is_visual(content):
        return FeatureSource.VLM
    return FeatureSource.VLM_EXCERPT


def has_little_text(content: Content) -> bool:
    """Return whether a page has so few words that they are weak evidence of what it shows."""
    words = content.all_text.split(maxsplit=_MAX_VISUAL_PAGE_WORDS)
    return len(words) <= _MAX_VISUAL_PAGE_WORDS


def _is_visual(content: Content) -> bool:
    """Return whether an excerpt would miss what a page shows. A short table's text is all that it shows."""
    if not has_little_text(content):
        return False
    return compute_table_row_share(content.all_text.splitlines()) < _MIN_TABLE_ROW_SHARE
