"""That every backend computes, from a saved adapter, what the model in training computed."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import tiny_qwen
import torch
from random_adapters import TUNED_PAIR_TYPES, write_random_adapter
from samples import build_noise_image

from sightrank import Reranker
from sightrank.documents.inputs import parse_content
from sightrank.readouts.base import ReadoutRequest
from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.runtime.checkpoint import find_checkpoint
from sightrank.vlm import lora
from sightrank.vlm.adapter import load_adapter
from sightrank.vlm.loading import load_vlm
from sightrank.vlm.smolvlm.transformers_backend import TiledTransformersBackend
from sightrank.vlm.transformers_backend import TransformersBackend


def compute_features(backend, tuned_pair_types=TUNED_PAIR_TYPES):
    """Return the likelihood and yes/no features of two images and a text."""
    candidates = [
        parse_content(candidate, "") for candidate in (build_noise_image(0), build_noise_image(1, (130, 130)), "blue")
    ]
    output = PointwiseReadout(tuned_pair_types).compute_features(
        backend, ReadoutRequest(parse_content("red", ""), candidates)
    )
    return np.array([[vector.values["likelihood"], vector.values["yes_no"]] for vector in output.features])


class TestSavedAdapter:
    @pytest.fixture(scope="class", params=["smolvlm", "qwen3_vl", "qwen3_5", "gemma4"])
    @staticmethod
    def tuning(request, tiny_model_directory, tmp_path_factory):
        """A model with a random adapter, and a backend that has loaded the saved adapter."""
        family = request.param
        adapter_directory = tmp_path_factory.mktemp("adapter")
        if family == "smolvlm":
            model_directory = tiny_model_directory
        elif family == "gemma4":
            model_directory = tiny.save_gemma4(adapter_directory / "model")
        else:
            model_directory = tiny_qwen.save_qwen(adapter_directory / "model", family)

        model = write_random_adapter(model_directory, adapter_directory)
        reranker = Reranker(model_directory, adapter=adapter_directory, dtype="float32", detail=128)
        return SimpleNamespace(
            family=family,
            model_directory=model_directory,
            adapter_directory=adapter_directory,
            model=model,
            backend=reranker.components.ranker.backend,
            tuned_features=compute_features(model),
            untuned_features=compute_features(model, ()),
        )

    def test_adapter_changes_every_feature(self, tuning):
        assert np.abs(tuning.tuned_features - tuning.untuned_features).min() > 0.002

    def test_default_backend_matches_model_on_tuned_pairs(self, tuning):
        np.testing.assert_allclose(compute_features(tuning.backend), tuning.tuned_features, atol=1e-3)

    def test_default_backend_matches_model_on_untuned_pairs(self, tuning):
        np.testing.assert_allclose(compute_features(tuning.backend, ()), tuning.untuned_features, atol=1e-3)

    def test_transformers_backend_matches_model(self, tuning):
        backend_class = TiledTransformersBackend if tuning.family == "smolvlm" else TransformersBackend
        processor, model = load_vlm(find_checkpoint(tuning.model_directory), "cpu", "float32")

        backend = backend_class(processor, model, tuning.backend.info, 128, load_adapter(tuning.adapter_directory))

        np.testing.assert_allclose(compute_features(backend), tuning.tuned_features, atol=1e-3)

    def test_gradient_reaches_first_layer(self, tuning):
        request = ReadoutRequest(parse_content("red", ""), ())
        prompt = PointwiseReadout(TUNED_PAIR_TYPES).build_prompts(request, parse_content(build_noise_image(0), ""))[0]

        (output,) = tuning.model.forward([prompt])
        output.logits[0].backward()

        gradients = [parameter.grad for name, parameter in tuning.model.parameters.items() if "layers.0." in name]
        assert gradients
        assert all(gradient.any() for gradient in gradients)


def test_int8_engine_applies_adapter(make_reranker, adapter_directory, monkeypatch):
    monkeypatch.setattr("sightrank.vlm.smolvlm.openvino_engine.run_exporter", tiny.export_in_process)
    float32_backend = make_reranker(adapter=adapter_directory).components.ranker.backend
    int8_backend = make_reranker(adapter=adapter_directory, dtype="int8").components.ranker.backend
    expected_features = compute_features(float32_backend)
    adapter_effect = np.abs(expected_features - compute_features(float32_backend, ())).mean()

    int8_error = np.abs(compute_features(int8_backend) - expected_features).mean()

    assert int8_error < adapter_effect / 4


def test_lora_mask_excludes_prefix():
    with lora.enable_adapter(2):
        masked_delta = lora.mask_delta(torch.ones(1, 3, 1))

    assert masked_delta.flatten().tolist() == [0, 0, 1]


def test_lora_mask_excludes_every_position_by_default():
    assert not lora.mask_delta(torch.ones(1, 3, 1)).any()
