"""The probe rejects a named encoder that differs from its reference implementation, and gives the cause."""

import socket

import huggingface_hub
import pytest
import tiny
import transformers
from tiny_encoders import (
    MODEL_SETTINGS,
    QUERY,
    TEXTS,
    TOKENIZER_SETTINGS,
    TRANSFORMER_SETTINGS,
    open_encoder,
    requires_int8,
    save_transformer,
    update_json,
)

from sightrank import ModelError
from sightrank.encoders import export, selection, torch_engine
from sightrank.runtime.checkpoint import find_checkpoint

CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}"
ENGINE_DTYPES = ["float32", pytest.param("int8", marks=requires_int8)]

pytestmark = pytest.mark.usefixtures("export_in_process")


@pytest.mark.parametrize("dtype", ENGINE_DTYPES)
@pytest.mark.parametrize(
    ("file_name", "settings", "cause"),
    [
        (TOKENIZER_SETTINGS, {"truncation_side": "left"}, "truncation_side='left'"),
        (TRANSFORMER_SETTINGS, {"query_length": 8}, "query_length=8"),
        (TRANSFORMER_SETTINGS, {"processing_kwargs": {"text": {"max_length": 8}}}, "processing_kwargs"),
        (TRANSFORMER_SETTINGS, {"config_args": {"hidden_act": "relu"}}, "sentence_bert_config.json"),
    ],
    ids=["left_truncation", "query_length", "processing_kwargs", "config_args"],
)
def test_probe_rejects_unsupported_setting(bert_directory, dtype, file_name, settings, cause):
    update_json(bert_directory / file_name, **settings)

    with pytest.raises(ModelError, match=cause):
        open_encoder(bert_directory, dtype=dtype).load()


def test_probe_rejects_chat_template(bert_directory):
    update_json(bert_directory / TOKENIZER_SETTINGS, chat_template=CHAT_TEMPLATE)
    text_modality = {"method": "forward", "method_output_name": "last_hidden_state"}
    modalities = {"text": text_modality, "message": text_modality | {"format": "flat"}}
    update_json(bert_directory / TRANSFORMER_SETTINGS, modality_config=modalities)

    with pytest.raises(ModelError, match="chat_template"):
        open_encoder(bert_directory).load()


@pytest.mark.parametrize("dtype", ENGINE_DTYPES)
def test_probe_rejects_decoder_as_cross_encoder(tmp_path, dtype):
    directory = save_transformer(
        tmp_path / "decoder", transformers.Qwen3ForSequenceClassification, transformers.Qwen3Config, num_labels=1
    )

    with pytest.raises(ModelError, match="would depend on the batch"):
        open_encoder(directory, "cross", dtype).load()


def test_probe_rejects_cross_encoder_with_tanh_activation(cross_encoder_directory):
    update_json(cross_encoder_directory / MODEL_SETTINGS, activation_fn="torch.nn.modules.activation.Tanh")

    with pytest.raises(ModelError, match="activation_fn is Tanh"):
        open_encoder(cross_encoder_directory, "cross").load()


def test_probe_rejects_unsupported_image_preprocessing(tmp_path):
    directory = tiny.save_siglip(tmp_path / "siglip")
    update_json(directory / "preprocessor_config.json", do_normalize=False)

    with pytest.raises(ModelError, match="image processor"):
        open_encoder(directory, "picture").load()


@requires_int8
def test_probe_rejects_inaccurate_int8_graph(bert_directory, monkeypatch):
    def binarize_weights(module, weight_levels):
        for weight in module.model.encoder.layer.parameters():
            weight.data = weight.sign()

    monkeypatch.setattr(export, "_quantize_transformer_layers", binarize_weights)

    with pytest.raises(ModelError, match="int8 embeddings have a cosine"):
        open_encoder(bert_directory, dtype="int8").load()


def test_probe_makes_no_network_request(bert_directory, cross_encoder_directory, monkeypatch):
    resolved_hosts = []

    def record_lookup(host, *arguments, **options):
        resolved_hosts.append(host)
        raise OSError("Name resolution is disabled in this test.")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", record_lookup)
    huggingface_hub.close_session()  # an open connection would need no lookup

    open_encoder(bert_directory).encode_query(QUERY)
    open_encoder(cross_encoder_directory, "cross").score(QUERY, TEXTS)

    assert resolved_hosts == []


def test_default_encoder_is_not_probed(bert_directory, monkeypatch):
    probed_roles = []
    monkeypatch.setattr(torch_engine, "verify_encoder", lambda checkpoint, role: probed_roles.append(role))
    monkeypatch.setitem(selection.DEFAULT_ENCODERS, "text", bert_directory.name)

    selection._load_engine("cpu", "float32", find_checkpoint(bert_directory), "text")

    assert probed_roles == []


def test_published_cross_encoder_passes_probe():
    encoder = open_encoder("cross-encoder/ms-marco-MiniLM-L6-v2", "cross")

    relevant_logit, unrelated_logit = encoder.score("When do owls hunt?", ["Owls hunt at night.", "Bread needs flour."])

    assert relevant_logit > 0
    assert unrelated_logit < 0
