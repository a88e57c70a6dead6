"""Writes a SmolVLM checkpoint as llama.cpp's two GGUF files."""

import json

import gguf
from safetensors.torch import load_file

# llama.cpp inserts its image markers into the text before it applies the template.
CHAT_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def write_tensors(writer, tensors, architecture, layer_count):
    name_map = gguf.get_tensor_name_map(architecture, layer_count)
    for name, tensor in tensors.items():
        uses_float16 = tensor.ndim == 2 and "position_embedding" not in name
        converted_tensor = tensor.half() if uses_float16 else tensor.float()
        writer.add_tensor(name_map.get_name(name, try_suffixes=(".weight", ".bias")), converted_tensor.numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer, tokenizer_path):
    tokenizer = json.loads(tokenizer_path.read_text())
    control_token_ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    token_ids = tokenizer["model"]["vocab"] | control_token_ids
    tokens = sorted(token_ids, key=token_ids.get)
    token_types = [gguf.TokenType.CONTROL if token in control_token_ids else gguf.TokenType.NORMAL for token in tokens]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges(merges)
    writer.add_eos_token_id(token_ids["<end_of_utterance>"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


def write_decoder(path, tokenizer_path, weights, config):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_tokenizer(writer, tokenizer_path)

    tensors = {}
    for name, tensor in weights.items():
        if "text_model" not in name and "lm_head" not in name:
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates adjacent channels, not halves
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        tensors[name.replace(".text_model", "")] = tensor
    write_tensors(writer, tensors, gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])


def write_vision_encoder(path, weights, config):
    writer = gguf.GGUFWriter(path, "clip")
    vision_config = config["vision_config"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision_config["image_size"])
    writer.add_vision_preproc_image_size(vision_config["image_size"])
    writer.add_vision_patch_size(vision_config["patch_size"])
    writer.add_vision_embedding_length(vision_config["hidden_size"])
    writer.add_vision_feed_forward_length(vision_config["intermediate_size"])
    writer.add_vision_block_count(vision_config["num_hidden_layers"])
    writer.add_vision_head_count(vision_config["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision_config["layer_norm_eps"])
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)

    tensors = {name: tensor for name, tensor in weights.items() if "vision_model" in name or "connector" in name}
    write_tensors(writer, tensors, gguf.MODEL_ARCH.MMPROJ, vision_config["num_hidden_layers"])


def convert_to_gguf(checkpoint_directory, output_directory):
    """Return the paths of the decoder and of the vision encoder."""
    weights = load_file(checkpoint_directory / "model.safetensors")
    config = json.loads((checkpoint_directory / "config.json").read_text())
    decoder_path = output_directory / "decoder.gguf"
    vision_encoder_path = output_directory / "vision_encoder.gguf"

    write_decoder(decoder_path, checkpoint_directory / "tokenizer.json", weights, config["text_config"])
    write_vision_encoder(vision_encoder_path, weights, config)
    return decoder_path, vision_encoder_path
