"""The hand-built graphs against transformers, on tiny models with random weights."""

import json

import numpy as np
import pytest
import torch
import transformers
from tiny_encoders import requires_int8

from sightrank._util.openvino import ov
from sightrank.encoders.config import EncoderConfig
from sightrank.encoders.native import support
from sightrank.encoders.native.layers import Int8Layers, QuantizedRows, create_constant, ops, rotate_blocks
from sightrank.encoders.native.siglip import build_siglip_text_graph, build_siglip_vision_graph
from sightrank.encoders.native.text_models import build_modernbert_graph, build_roberta_classifier_graph
from sightrank.encoders.native.weights import open_weights
from sightrank.encoders.selection import DEFAULT_ENCODERS
from sightrank.runtime.checkpoint import Checkpoint, find_checkpoint

pytestmark = requires_int8

WIDTH = 32
SIZES = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
MAX_TOKENS = 96
# A sequence's token count and padded length. The first is shorter than the sliding window.
LENGTHS = [(3, 32), (32, 32), (70, 96)]


class UnroundedLayers(Int8Layers):
    """Layers with the rotations but not the rounding, so that a graph's structure can be tested exactly."""

    def quantize_rotated_rows(self, rows, rotation):
        return QuantizedRows(ops.multiply(rows, create_constant(0.5)), create_constant(2), rotation)

    def multiply_unscaled(self, rows, weight):
        return ops.matmul(rows.values, create_constant(rotate_blocks(weight, rows.rotation)), False, True)


UNROUNDED_LAYERS = UnroundedLayers(63, uses_convolutions=False)


def save_model(model_class, config, directory, dtype=torch.float32):
    """Save a model whose every parameter is random, and return it with its weights and its config.json."""
    torch.manual_seed(0)
    model = model_class(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        is_norm_weight = parameter.ndim == 1 and name.endswith("weight")
        parameter.copy_(parameter.normal_(float(is_norm_weight), 0.2).to(dtype))
    model.save_pretrained(directory, state_dict={name: value.to(dtype) for name, value in model.state_dict().items()})
    return model, open_weights(directory), json.loads((directory / "config.json").read_text())


def compile_graph(graph):
    return ov.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def build_text_inputs(token_count, padded_length):
    """Return random token embeddings, and the graph's inputs for them, with random padding."""
    embeddings = np.random.default_rng(token_count).normal(size=(1, padded_length, WIDTH)).astype(np.float32)
    mask = (np.arange(padded_length)[None] < token_count).astype(np.int64)
    return torch.from_numpy(embeddings[:, :token_count]), [embeddings, np.zeros_like(mask), mask]


def normalize(embeddings):
    return torch.nn.functional.normalize(embeddings).numpy()


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    config = transformers.XLMRobertaConfig(**SIZES, vocab_size=8, num_labels=1, type_vocab_size=1)
    return save_model(transformers.XLMRobertaForSequenceClassification, config, tmp_path_factory.mktemp("roberta"))


def test_modernbert_matches_transformers(tmp_path):
    # Layers 0 and 3 are global, 1 and 2 attend in blocks, and 3 to 5 compute only their first rows.
    settings = {"global_attn_every_n_layers": 3, "global_rope_theta": 1000.0, "local_rope_theta": 10.0}
    token_ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.ModernBertConfig(
        **SIZES | {"num_hidden_layers": 6},
        **settings,
        **token_ids,
        vocab_size=8,
        local_attention=16,
        hidden_activation="silu",
    )
    model, weights, saved_config = save_model(transformers.ModernBertModel, config, tmp_path, torch.bfloat16)

    graph = compile_graph(build_modernbert_graph(weights, saved_config | settings, UNROUNDED_LAYERS, MAX_TOKENS))

    for lengths in LENGTHS:
        embeddings, inputs = build_text_inputs(*lengths)
        expected = normalize(model(inputs_embeds=embeddings).last_hidden_state[:, 0])
        np.testing.assert_allclose(graph(inputs)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("layers", "tolerance"),
    [
        pytest.param(UNROUNDED_LAYERS, 1e-4, id="unrounded"),
        pytest.param(Int8Layers(63, uses_convolutions=False), 0.05, id="matrix_products"),
        pytest.param(Int8Layers(63, uses_convolutions=True), 0.05, id="convolutions"),
    ],
)
def test_roberta_classifier_matches_transformers(roberta, layers, tolerance):
    model, weights, config = roberta

    graph = compile_graph(build_roberta_classifier_graph(weights, config, layers, MAX_TOKENS))

    for lengths in LENGTHS:
        embeddings, inputs = build_text_inputs(*lengths)
        np.testing.assert_allclose(graph(inputs)[0], model(inputs_embeds=embeddings).logits, atol=tolerance)


def test_siglip_matches_transformers(tmp_path):
    text_config = SIZES | {"vocab_size": 8, "max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.SiglipConfig(text_config=text_config, vision_config=SIZES | {"image_size": 48})
    model, weights, saved_config = save_model(transformers.SiglipModel, config, tmp_path)
    token_ids = torch.arange(8)[None]
    token_embeddings = model.text_model.embeddings.token_embedding(token_ids)
    image = np.random.default_rng(0).integers(0, 256, (1, 48, 48, 3), np.uint8)
    settings = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}
    pixels = (image / 255 - settings["image_mean"]) / settings["image_std"]
    expected = model(token_ids, torch.from_numpy(pixels).float().permute(0, 3, 1, 2))

    text_graph = compile_graph(build_siglip_text_graph(weights, saved_config, UNROUNDED_LAYERS))
    vision_graph = compile_graph(build_siglip_vision_graph(weights, saved_config, UNROUNDED_LAYERS, 48, settings))

    text_inputs = [token_embeddings.numpy(), token_ids.numpy(), token_ids.numpy()]
    np.testing.assert_allclose(text_graph(text_inputs)[0], expected.text_embeds, atol=1e-4)
    np.testing.assert_allclose(vision_graph([image])[0], expected.image_embeds, atol=1e-4)


@pytest.mark.parametrize("role", DEFAULT_ENCODERS)
def test_default_encoder_has_native_graph(role):
    assert support.has_native_graph(find_checkpoint(DEFAULT_ENCODERS[role]), role)


def test_changed_architecture_has_no_native_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "read_encoder_config", lambda *_: EncoderConfig())
    (tmp_path / "config.json").write_text('{"model_type": "xlm-roberta", "hidden_act": "relu", "type_vocab_size": 1}')

    assert not support.has_native_graph(Checkpoint("changed", tmp_path, "", "xlm-roberta"), "cross")
