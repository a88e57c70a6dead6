"""Tiny random-weight models of the real classes, with real tokenizers and processors. Qwen's are in tiny_qwen."""

import importlib
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from sightrank.runtime.graphs import get_weight_levels

SINGLE_TOKEN_WORDS = [
    *"ABCDEFGHIJKLMNOP",
    *("yes", "Yes", "no", "No", "True", "False"),
    *("red", "blue", "Candidate", "Question"),
]
TEXT_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # large enough that the input changes the output measurably
    "pad_token_id": 0,
}
GEMMA4_MODALITY_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}


def build_tokenizer_corpus():
    """Return each of `SINGLE_TOKEN_WORDS`, without and with a leading space."""
    corpus = []
    for word in SINGLE_TOKEN_WORDS:
        corpus += [word, f" {word}"]
    return corpus


def train_tokenizer(special_tokens, **tokenizer_options):
    """Train a byte-level BPE tokenizer."""
    backend_tokenizer = Tokenizer(models.BPE())
    backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend_tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", *special_tokens],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend_tokenizer.train_from_iterator(build_tokenizer_corpus(), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer, pad_token="<pad>", **tokenizer_options
    )


def build_chat_template(message_start, image_token, message_end, generation_prompt):
    return (
        "{% for m in messages %}" + message_start + "{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '" + image_token + "' }}{% endfor %}" + message_end + "{% endfor %}"
        "{% if add_generation_prompt %}" + generation_prompt + "{% endif %}"
    )


def save_random_vlm(directory, config, processor):
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    processor.save_pretrained(directory)


def save_smolvlm(directory):
    """Save a SmolVLM with tiles of 64 pixels and 4 tokens, and return `directory`."""
    special_tokens = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    for row in range(1, 7):
        special_tokens += [f"<row_{row}_col_{column}>" for column in range(1, 7)]
    text_tokenizer = train_tokenizer(special_tokens)

    image_processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 128}, max_image_size={"longest_edge": 64}, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    chat_template = build_chat_template(
        message_start="{{ m.role | capitalize }}: ",
        image_token="<image>",
        message_end="<end_of_utterance>{{ '\\n' }}",
        generation_prompt="Assistant:",
    )
    processor = transformers.Idefics3Processor(
        image_processor, text_tokenizer, image_seq_len=4, chat_template=chat_template
    )

    vision_config = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 64,
        "patch_size": 16,
    }
    config = transformers.Idefics3Config(
        vision_config=vision_config,
        text_config=TEXT_CONFIG | {"model_type": "llama", "vocab_size": len(text_tokenizer)},
        scale_factor=2,
        image_token_id=text_tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    save_random_vlm(directory, config, processor)
    return directory


def save_smolvlm2(directory):
    """Save SmolVLM's layers under SmolVLM2's model type, whose processor needs a package that isn't installed."""
    save_smolvlm(directory)
    for file_name in ("config.json", "processor_config.json"):
        path = directory / file_name
        path.write_text(path.read_text().replace("idefics3", "smolvlm").replace("Idefics3", "SmolVLM"))
    return directory


def save_gemma4(directory):
    """Save a Gemma 4, which runs on the transformers backend only, and return `directory`."""
    special_tokens = ["<|turn>", "<turn|>", "<|video|>", *GEMMA4_MODALITY_TOKENS.values()]
    text_tokenizer = train_tokenizer(
        special_tokens, bos_token="<bos>", extra_special_tokens=dict(GEMMA4_MODALITY_TOKENS)
    )
    chat_template = build_chat_template(
        message_start="<|turn>{{ m.role }}\n",
        image_token="<|image|>",
        message_end="<turn|>\n",
        generation_prompt="<|turn>model\n",
    )
    text_tokenizer.chat_template = "{{ bos_token }}" + chat_template.replace("part.text", "part.text | trim")
    save_random_vlm(directory, build_gemma4_config(text_tokenizer), text_tokenizer)

    processor_config = {
        "image_processor": json.loads(transformers.Gemma4ImageProcessorPil(max_soft_tokens=280).to_json_string()),
        "feature_extractor": json.loads(transformers.Gemma4AudioFeatureExtractor().to_json_string()),
    }
    (directory / "processor_config.json").write_text(json.dumps(processor_config))
    return directory


def build_gemma4_config(text_tokenizer):
    text_config = TEXT_CONFIG | {
        "vocab_size": len(text_tokenizer),
        "vocab_size_per_layer_input": len(text_tokenizer),
        "hidden_size_per_layer_input": 8,
        "global_head_dim": 16,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "final_logit_softcapping": 3.0,
    }
    vision_config = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "head_dim": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    token_ids = {}
    for name in ("image_token", "boi_token", "eoi_token", "audio_token"):
        token_ids[f"{name}_id"] = text_tokenizer.convert_tokens_to_ids(GEMMA4_MODALITY_TOKENS[name])
    return transformers.Gemma4Config(
        text_config=text_config, vision_config=vision_config, tie_word_embeddings=True, **token_ids
    )


def save_siglip(directory):
    """Save a SigLIP for images of 32 pixels, and return `directory`."""
    text_tokenizer = train_tokenizer([])
    layer_config = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    token_ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.SiglipConfig(
        text_config=layer_config | token_ids | {"vocab_size": len(text_tokenizer), "max_position_embeddings": 16},
        vision_config=layer_config | {"image_size": 32, "patch_size": 8},
    )
    torch.manual_seed(0)
    transformers.SiglipModel(config).save_pretrained(directory)
    text_tokenizer.save_pretrained(directory)
    transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(directory)
    return directory


@torch.no_grad()
def export_in_process(module_name, arguments, description, graph_count):
    """Replace `run_exporter`, to save the seconds in which its child process imports torch."""
    importlib.import_module(module_name).export(*map(str, arguments), get_weight_levels())
