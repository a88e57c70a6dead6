"""Every combination of text and images, as the query and as a candidate."""

import pytest
from samples import build_noise_image

from sightrank import MultimodalInput

INPUTS = {
    "text": "text",
    "image": build_noise_image(0),
    "text-with-image": MultimodalInput("both", [build_noise_image(1)]),
    "two-images": MultimodalInput(images=(build_noise_image(2), build_noise_image(3))),
}


@pytest.mark.parametrize("query_modality", INPUTS)
def test_each_candidate_modality_gets_distinct_score(reranker, query_modality):
    scores = reranker.rank(INPUTS[query_modality], list(INPUTS.values())).scores

    assert len(set(scores)) == len(INPUTS)
