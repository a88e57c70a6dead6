"""The pair types, built-in weights and "contrast" feature that only calibrations of format 1 use."""

from collections.abc import Sequence

import numpy as np

from sightrank.documents.inputs import Content
from sightrank.readouts.likelihood import sum_smoothed_pmi
from sightrank.readouts.pair_types import PairType, classify_pair, has_page_length, is_question
from sightrank.storage.migrations import PASSAGE_PAIR_TYPE, SCAN_PAIR_TYPE

FORMAT1_CALIBRATION_FILE = "pointwise-1.json"
_CONTRAST_CANDIDATE_WEIGHT = 0.2


def classify_pair_by_wording(query: Content, candidate: Content) -> str:
    """Return the pair type in format 1, where it also depends on whether the query is a question."""
    pair_type = classify_pair(query, candidate)
    if pair_type is PairType.TEXT:
        return PASSAGE_PAIR_TYPE if is_question(query.text) else pair_type.value
    if query.images or (pair_type is PairType.PAGE and has_page_length(candidate.all_text)):
        return pair_type.value
    return SCAN_PAIR_TYPE if is_question(query.text) else PairType.PHOTO.value


def compute_contrast(pmi_by_candidate: Sequence[np.ndarray]) -> list[float]:
    """Score each candidate by the query tokens that it predicts better than the list's average. Fusion weighs it."""
    token_count = min(map(len, pmi_by_candidate))
    pmi_matrix = np.array([pmi[:token_count] for pmi in pmi_by_candidate], dtype=float)
    relative_pmi_matrix = pmi_matrix - np.logaddexp.reduce(pmi_matrix, axis=0) + np.log(len(pmi_matrix))
    return [sum_smoothed_pmi(pmi, _CONTRAST_CANDIDATE_WEIGHT) for pmi in relative_pmi_matrix]
