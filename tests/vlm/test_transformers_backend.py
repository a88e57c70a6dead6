"""The transformers backend on Gemma 4, for which the batched backend has no engine."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from samples import build_noise_image

from sightrank import ForwardVLMReranker, Reranker
from sightrank.vlm.processors import load_processor


@pytest.fixture(scope="module")
def gemma4_directory(tmp_path_factory):
    return tiny.save_gemma4(tmp_path_factory.mktemp("gemma4"))


def test_label_logits_match_soft_capped_model_output(gemma4_directory):
    processor = load_processor(gemma4_directory)
    model = transformers.AutoModelForImageTextToText.from_pretrained(gemma4_directory)
    label_ids = processor.tokenizer.convert_tokens_to_ids(["A", "B", "C"])
    model_inputs = {}

    def record_inputs(_model, _arguments, keyword_arguments):
        model_inputs.update(keyword_arguments)

    with model.register_forward_pre_hook(record_inputs, with_kwargs=True):
        result = ForwardVLMReranker(processor, model).rank("red", [build_noise_image(0), build_noise_image(1), "text"])

    with torch.inference_mode():
        expected_logits = model(**model_inputs).logits[0, -1, label_ids]
    assert "pixel_values" in model_inputs
    np.testing.assert_allclose(result.label_logits, expected_logits, atol=2e-4)


def test_images_with_extreme_sizes_get_distinct_scores(gemma4_directory):
    images = [build_noise_image(0), build_noise_image(1, (4096, 18)), build_noise_image(2, (1, 1))]

    scores = Reranker(gemma4_directory, readout="pointwise").rank("red", images).scores

    assert len(set(scores)) == 3
