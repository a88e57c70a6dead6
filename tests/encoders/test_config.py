"""Unsupported settings are rejected from the configuration files alone, whichever engine would run the model."""

import json

import pytest
from tiny_encoders import MODEL_SETTINGS, POOLING_SETTINGS, TRANSFORMER_SETTINGS, open_encoder, update_json

from sightrank import ModelError


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    ("file_name", "settings", "cause"),
    [
        (MODEL_SETTINGS, {"similarity_fn_name": "dot"}, "similarity_fn_name='dot'"),
        (MODEL_SETTINGS, {"prompts": {"query": "Question: "}, "default_prompt_name": "query"}, "default_prompt_name"),
        (MODEL_SETTINGS, {"truncate_dim": -1}, "truncate_dim=-1"),
        (TRANSFORMER_SETTINGS, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
    ],
    ids=["dot_similarity", "ambiguous_default_prompt", "negative_truncate_dim", "separate_tokenizer"],
)
def test_load_rejects_unsupported_setting(bert_directory, dtype, file_name, settings, cause):
    update_json(bert_directory / file_name, **settings)

    with pytest.raises(ModelError, match=cause):
        open_encoder(bert_directory, dtype=dtype).load()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_load_rejects_pooling_that_excludes_prompt(bert_directory, dtype):
    update_json(bert_directory / MODEL_SETTINGS, prompts={"query": "Question: "})
    update_json(bert_directory / POOLING_SETTINGS, include_prompt=False)

    with pytest.raises(ModelError, match="include_prompt=False"):
        open_encoder(bert_directory, dtype=dtype).load()


def test_load_rejects_remote_code_module(bert_directory):
    modules_path = bert_directory / "modules.json"
    modules = json.loads(modules_path.read_text())
    modules[1]["type"] = "custom_pooling.Pooling"
    modules_path.write_text(json.dumps(modules))

    with pytest.raises(ModelError, match="remote code"):
        open_encoder(bert_directory).load()


def test_load_rejects_unmerged_lora(bert_directory, tmp_path):
    adapter_directory = tmp_path / "adapter"
    adapter_directory.mkdir()
    adapter_config = {"base_model_name_or_path": str(bert_directory)}
    (adapter_directory / "adapter_config.json").write_text(json.dumps(adapter_config))

    with pytest.raises(ModelError, match="LoRA"):
        open_encoder(adapter_directory).load()
