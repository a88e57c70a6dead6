"""Tiny Qwen models that differ from the published checkpoints in their sizes only.

The files are written directly, because `save_pretrained` would write the current format instead of theirs: older keys
in config.json, older tensor names, bfloat16, tied weights without an LM head, and their processors' settings.
"""

import json

import peft
import safetensors.torch
import torch
import transformers
from tiny import TEXT_CONFIG, build_tokenizer_corpus

VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", *VISION_TOKENS.values()]
IMAGE_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
BOUNDARY_TOKENS = [">:(", ":(", "<Document", ".\n\n"]  # they would straddle the end of a wrongly split prefix
FAMILIES_BY_MODEL_NAME = {
    "Qwen3-VL-Reranker-tiny": "qwen3_vl",
    "LightOn-rerank-PW-tiny": "qwen3_5",
    "MonoQwen2-VL-tiny": "qwen2_vl",
}


def build_chat_template(family):
    """Build the template. Qwen2-VL adds a system message. Qwen3.5 trims each message, and thinks by default."""
    content_items = (
        "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + IMAGE_PLACEHOLDER + "' }}{% endfor %}"
    )
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + content_items + "{% endif %}"
    system_message = ""
    generation_prompt = "<|im_start|>assistant\n"
    if family == "qwen2_vl":
        default_message = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        system_message = "{% if messages[0].role != 'system' %}" + default_message + "{% endif %}"
    if family == "qwen3_5":
        content = "{% filter trim %}" + content + "{% endfilter %}"
        generation_prompt += "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"

    messages = "{% for m in messages %}<|im_start|>{{ m.role }}\n" + content + "<|im_end|>\n{% endfor %}"
    return system_message + messages + "{% if add_generation_prompt %}" + generation_prompt + "{% endif %}"


def train_tokenizer(family, texts):
    corpus = [*build_tokenizer_corpus(), *BOUNDARY_TOKENS, *texts]
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(corpus, 1000, show_progress=False)
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL_TOKENS, "eos_token": "<|im_end|>"})
    if family != "qwen2_vl":
        tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def build_config(family, tokenizer):
    """Build the content of config.json."""
    config = {name: tokenizer.convert_tokens_to_ids(token) for name, token in VISION_TOKENS.items()}
    config |= {"model_type": family, "tie_word_embeddings": True}

    text_config = TEXT_CONFIG | {"vocab_size": len(tokenizer), "max_position_embeddings": 32768}
    text_config |= {"bos_token_id": 0, "eos_token_id": 0}
    del text_config["pad_token_id"]

    if family == "qwen2_vl":
        return config | build_qwen2_config(text_config)
    return config | build_qwen3_config(family, text_config)


def build_qwen2_config(text_config):
    """Build Qwen2-VL's keys. Its text model's are at the top level."""
    vision_config = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "in_chans": 3, "patch_size": 14}
    config = text_config | {
        "rope_theta": 100.0,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "vision_config": vision_config,
        "torch_dtype": "bfloat16",
        "use_sliding_window": False,
    }
    del config["head_dim"]
    return config


def build_qwen3_config(family, text_config):
    vision_config = {
        "model_type": family,
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 64,
        "patch_size": 16,
        "deepstack_visual_indexes": [0, 1] if family == "qwen3_vl" else [],
    }
    text_config = text_config | {"model_type": f"{family}_text", "tie_word_embeddings": True, "dtype": "bfloat16"}
    rope_config = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}

    if family == "qwen3_vl":
        text_config |= {"rope_theta": 100.0, "rope_scaling": rope_config}
    else:
        rope_config |= {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        text_config |= {
            "rope_parameters": rope_config,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "mtp_num_hidden_layers": 1,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,  # more value heads than key heads, as in the models of 4B and above
        }
    return {"text_config": text_config, "vision_config": vision_config}


def build_preprocessor_config(family, model_name):
    config = {"merge_size": 2, "temporal_patch_size": 2}
    if family == "qwen2_vl":
        return config | {
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
            "patch_size": 14,
            "min_pixels": 3136,
            "max_pixels": 12_845_056,
            "image_processor_type": "Qwen2VLImageProcessor",
            "processor_class": "Qwen2VLProcessor",
        }

    config |= {
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "patch_size": 16,
        "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    }
    if model_name.startswith("Qwen3-VL-Reranker"):
        config |= {"min_pixels": 4096, "max_pixels": 1280 * 32 * 32}
    return config | {"image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor"}


def to_legacy_name(tensor_name):
    """Return the name that transformers gave a Qwen2-VL tensor before release 4.52."""
    return tensor_name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


def save_qwen(directory, family, config_overrides=None, texts=()):
    """Save a checkpoint, and return `directory`.

    Args:
        directory: If its name is in `FAMILIES_BY_MODEL_NAME`, the checkpoint imitates that reranker.
        family: The `model_type`.
        config_overrides: By section of config.json, the values to replace.
        texts: Each of their words becomes one token.
    """
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer = train_tokenizer(family, texts)
    config = build_config(family, tokenizer)
    for section, overrides in (config_overrides or {}).items():
        config[section] |= overrides

    tokenizer.save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "preprocessor_config.json").write_text(json.dumps(build_preprocessor_config(family, directory.name)))
    save_chat_templates(directory, family)
    save_random_weights(directory, family)
    return directory


def save_chat_templates(directory, family):
    chat_template = build_chat_template(family)
    if family == "qwen2_vl":
        (directory / "chat_template.json").write_text(json.dumps({"chat_template": chat_template}))
        return

    (directory / "chat_template.jinja").write_text(chat_template)
    if directory.name in FAMILIES_BY_MODEL_NAME:  # the rerankers have a second template, for sentence-transformers
        template_directory = directory / "additional_chat_templates"
        template_directory.mkdir()
        (template_directory / "reranker.jinja").write_text("{{ raise_exception('not the default chat template') }}")


def save_random_weights(directory, family):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(directory))
    weights = {name: tensor.bfloat16() for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    if family == "qwen2_vl":
        weights = {to_legacy_name(name): tensor for name, tensor in weights.items()}
    if family == "qwen3_5":
        weights["mtp.fc.weight"] = torch.zeros(64, 128, dtype=torch.bfloat16)
    safetensors.torch.save_file(weights, directory / "model.safetensors", {"format": "pt"})


def save_lora(directory, base_model_directory, rename_tensor=to_legacy_name):
    """Save a LoRA without its base model, as MonoQwen2-VL is published. Return the base model with that LoRA."""
    lora_config = peft.LoraConfig(target_modules=["q_proj", "down_proj", "qkv"], init_lora_weights=False)
    torch.manual_seed(1)
    base_model = transformers.AutoModelForImageTextToText.from_pretrained(base_model_directory, dtype="float32")
    peft_model = peft.get_peft_model(base_model, lora_config)
    peft_model.save_pretrained(directory)

    weights_path = directory / "adapter_model.safetensors"
    weights = safetensors.torch.load(weights_path.read_bytes())
    safetensors.torch.save_file({rename_tensor(name): tensor for name, tensor in weights.items()}, weights_path)
    return peft_model
