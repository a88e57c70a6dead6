"""Tiny random-weight encoders, and helpers that edit their settings and open them."""

import json

import pytest
import tiny
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from sightrank.encoders import selection
from sightrank.runtime import graphs
from sightrank.storage.store import Store

QUERY = "Is the Candidate red?"
TEXTS = ["No", "The Candidate is BLUE, and the Question is red.", "A long Question. " * 12]

MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
POOLING_SETTINGS = "1_Pooling/config.json"
TOKENIZER_SETTINGS = "tokenizer_config.json"

# The settings that 0.3.0 ignored, as (file name, settings).
SPACE_CHANGING_SETTINGS = [
    pytest.param(MODEL_SETTINGS, {"truncate_dim": 24}, id="truncate_dim"),
    pytest.param(
        MODEL_SETTINGS, {"prompts": {"query": "", "task": "True: "}, "default_prompt_name": "task"}, id="default_prompt"
    ),
    pytest.param(TRANSFORMER_SETTINGS, {"do_lower_case": True}, id="do_lower_case"),
]

requires_int8 = pytest.mark.skipif(not graphs.is_int8_supported("cpu"), reason="The int8 engine runs on x86 only.")

_LAYER_CONFIG = tiny.TEXT_CONFIG | {"num_hidden_layers": 2, "max_position_embeddings": 96}


def save_transformer(directory, model_class, config_class, **config_options):
    tokenizer = tiny.train_tokenizer([])
    config = config_class(vocab_size=len(tokenizer), **_LAYER_CONFIG, **config_options)
    torch.manual_seed(0)
    model_class(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def save_text_encoder(directory, model_class, config_class, **config_options):
    save_transformer(directory, model_class, config_class, **config_options)
    modules = [Transformer(str(directory)), Pooling(_LAYER_CONFIG["hidden_size"])]
    SentenceTransformer(modules=modules, device="cpu").save(str(directory), create_model_card=False)
    return directory


def save_gemma3(directory, **config_options):
    return save_text_encoder(
        directory,
        transformers.Gemma3TextModel,
        transformers.Gemma3TextConfig,
        sliding_window=64,
        layer_types=["sliding_attention", "full_attention"],
        **config_options,
    )


def save_cross_encoder(directory):
    save_transformer(directory, transformers.BertForSequenceClassification, transformers.BertConfig, num_labels=1)
    update_json(directory / TOKENIZER_SETTINGS, model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    model = CrossEncoder(str(directory), device="cpu", local_files_only=True)
    model.save(str(directory), create_model_card=False)
    return directory


def update_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def open_encoder(source, role="text", dtype="float32", store=None):
    choice = dict.fromkeys(selection.DEFAULT_ENCODERS) | {role: source}
    (encoder,) = selection.open_encoders(choice, "cpu", dtype, store or Store()).enabled_encoders
    return encoder
