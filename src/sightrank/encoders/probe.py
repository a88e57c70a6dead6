"""Compares a named encoder with its reference implementation on fixed inputs, and refuses it if they differ.

The reference is sentence-transformers for text encoders and cross-encoders, and transformers for SigLIP. Both sides run
in float32 on the CPU, so the tolerance does not depend on the device or the dtype.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn

from sightrank.encoders.config import MAX_TOKENS, EncoderConfig, read_encoder_config
from sightrank.encoders.engine import TextInput, build_sequence, pad_sequences
from sightrank.encoders.modules import EncoderModules, load_modules
from sightrank.encoders.spec import Role
from sightrank.errors import ModelError
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.runtime.loading import guard_model_loading

_QUERY = "When do Owls hunt?"
_TEXTS = (
    "Yes",
    "Owls hunt at NIGHT; the Café in Zürich (est. 1987) opens at 9:30. Совы охотятся ночью. 猫头鹰在夜间捕食。",
    # Longer than MAX_TOKENS and not periodic, so that a different truncation gives different tokens.
    " ".join(f"Row {number} has {number * number} items." for number in range(MAX_TOKENS // 4)),
)
_PADDING_LENGTH = 8
_FLOAT32_TOLERANCE = 1e-3  # relative to the largest norm of an expected output
_MIN_INT8_COSINE = 0.98
_INT8_LOGIT_TOLERANCE = 0.25
_INT8_RELATIVE_LOGIT_TOLERANCE = 0.05
_OFFLINE_OPTIONS = {"local_files_only": True, "trust_remote_code": False}


@dataclass(frozen=True)
class _ReferenceSample:
    text: TextInput  # with its prompt
    token_ids: list[int]
    output: np.ndarray


@dataclass(frozen=True)
class _Reference:
    library: str
    samples: list[_ReferenceSample]
    tokenizer_settings: str  # for error messages
    image_embedding: np.ndarray | None = None


@dataclass(frozen=True)
class Probe:
    """The probe's inputs, in the engines' format, and the reference's outputs."""

    sequences: list[np.ndarray]
    expected_outputs: np.ndarray
    pixels: np.ndarray | None
    expected_image_embedding: np.ndarray | None


def verify_encoder(checkpoint: Checkpoint, role: Role) -> Probe:
    """Raise ModelError, with the cause, unless the modules that both engines run match the reference."""
    config = read_encoder_config(checkpoint, role)
    modules = load_modules(checkpoint, role, "float32")
    with guard_model_loading(checkpoint.name, "the CPU"), _suppress_reference_warnings(), torch.no_grad():
        if role == "picture":
            reference = _run_siglip_reference(checkpoint)
        elif role == "cross":
            reference = _run_cross_encoder_reference(checkpoint, config)
        else:
            reference = _run_text_reference(checkpoint, config)

        sequences = _verify_tokens(modules, reference)
        expected_outputs = np.stack([sample.output for sample in reference.samples])
        _verify_outputs(modules, sequences, expected_outputs, reference.library)
        pixels = None
        if reference.image_embedding is not None:
            pixels = _verify_image(modules, reference.image_embedding)
    return Probe(sequences, expected_outputs, pixels, reference.image_embedding)


def verify_int8_outputs(outputs: np.ndarray, expected_outputs: np.ndarray, role: Role) -> None:
    """Raise ModelError if a compiled graph's outputs differ from the reference's by more than int8 rounding."""
    if role == "cross":
        error = np.abs(outputs - expected_outputs).max()
        tolerance = _INT8_LOGIT_TOLERANCE + _INT8_RELATIVE_LOGIT_TOLERANCE * np.abs(expected_outputs).max()
        if not error <= tolerance:
            raise ModelError(f"its int8 logits differ from float32 by {error:.3g}, over the limit of {tolerance:.3g}")
        return
    cosine = (outputs * expected_outputs).sum(-1).min()
    if not cosine >= _MIN_INT8_COSINE:
        raise ModelError(f"its int8 embeddings have a cosine of {cosine:.3f} with float32, under {_MIN_INT8_COSINE}")


@contextmanager
def _suppress_reference_warnings() -> Iterator[None]:
    library_logger = logging.getLogger("sentence_transformers")
    previous_level = library_logger.level
    library_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        library_logger.setLevel(previous_level)


def _load_reference_model(model_class: Any, checkpoint: Checkpoint) -> Any:
    # attn_implementation=None overrides a saved value, which could name a kernel to download from the hub.
    model_kwargs = {"dtype": "float32", "attn_implementation": None}
    model = model_class(str(checkpoint.directory), device="cpu", model_kwargs=model_kwargs, **_OFFLINE_OPTIONS)
    model.max_seq_length = min(model.max_seq_length, MAX_TOKENS)
    return model


def _get_token_ids(features: dict[str, Any]) -> list[int]:
    """Return the first sequence of a preprocessed batch, without its padding."""
    token_ids = features["input_ids"][0]
    if "attention_mask" in features:
        token_ids = token_ids[features["attention_mask"][0].bool()]
    return [int(token_id) for token_id in token_ids]


def _describe_tokenizer_settings(model: Any) -> str:
    transformer = model[0]
    settings = {
        "chat_template": "message" in transformer.modality_config,
        "max_seq_length": model.max_seq_length,
        "truncation_side": model.tokenizer.truncation_side,
        "query_length": transformer.query_length,
        "document_length": transformer.document_length,
        "query_expansion": transformer.query_expansion,
        "processing_kwargs": transformer.processing_kwargs,
        "prompts": {name: prompt for name, prompt in model.prompts.items() if prompt},
    }
    return ", ".join(f"{name}={value!r}" for name, value in settings.items() if value)


def _run_text_reference(checkpoint: Checkpoint, config: EncoderConfig) -> _Reference:
    from sentence_transformers import SentenceTransformer

    model = _load_reference_model(SentenceTransformer, checkpoint)
    samples = []
    for task, prompt in (("query", config.query_prompt), ("document", config.document_prompt)):
        for text in _TEXTS:
            token_ids = _get_token_ids(model.preprocess([text], prompt=prompt, task=task))
            embedding = model.encode(text, prompt=prompt, task=task, normalize_embeddings=True, show_progress_bar=False)
            samples.append(_ReferenceSample(prompt + text, token_ids, embedding))
    return _Reference("sentence-transformers", samples, _describe_tokenizer_settings(model))


def _run_cross_encoder_reference(checkpoint: Checkpoint, config: EncoderConfig) -> _Reference:
    from sentence_transformers import CrossEncoder

    model = _load_reference_model(CrossEncoder, checkpoint)
    # The output is used as a logit, which it is under these two activations only.
    if not isinstance(model.activation_fn, nn.Identity | nn.Sigmoid):
        raise ValueError(f"its activation_fn is {type(model.activation_fn).__name__}, not Sigmoid or Identity")
    samples = []
    for text in _TEXTS:
        pairs = [(_QUERY, text)]
        token_ids = _get_token_ids(model.preprocess(pairs, prompt=config.query_prompt))
        logits = model.predict(pairs, activation_fn=nn.Identity(), show_progress_bar=False)
        samples.append(_ReferenceSample((config.query_prompt + _QUERY, text), token_ids, logits))
    return _Reference("sentence-transformers", samples, _describe_tokenizer_settings(model))


def _run_siglip_reference(checkpoint: Checkpoint) -> _Reference:
    model = transformers.AutoModel.from_pretrained(checkpoint.directory, dtype="float32", **_OFFLINE_OPTIONS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.directory, **_OFFLINE_OPTIONS)
    image_processor = transformers.AutoImageProcessor.from_pretrained(
        checkpoint.directory, backend="pil", **_OFFLINE_OPTIONS
    )
    max_length = model.config.text_config.max_position_embeddings
    samples = []
    for text in map(str.lower, _TEXTS):
        token_ids = tokenizer(text, padding="max_length", truncation=True, max_length=max_length).input_ids
        embedding = model.text_model(torch.tensor([token_ids])).pooler_output[0]
        samples.append(_ReferenceSample(text, token_ids, nn.functional.normalize(embedding, dim=0).numpy()))
    pixel_values = image_processor(_create_image(), return_tensors="pt").pixel_values
    image_embedding = nn.functional.normalize(model.vision_model(pixel_values).pooler_output).numpy()
    settings = f"padding_side={tokenizer.padding_side!r}, truncation_side={tokenizer.truncation_side!r}"
    return _Reference("transformers", samples, settings, image_embedding)


def _create_image() -> Image.Image:
    """Create a non-square image, so that cropping and resizing give different pixels."""
    pixels = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize((320, 240), Image.Resampling.BICUBIC)


def _verify_tokens(modules: EncoderModules, reference: _Reference) -> list[np.ndarray]:
    """Compare each sample's token ids with the reference's, and return its sequence."""
    tokenizer = modules.tokenizer
    modules.spec.configure_tokenizer(tokenizer)
    sequences = []
    for sample in reference.samples:
        encoding = tokenizer.encode_batch_fast([sample.text])[0]
        if encoding.ids != sample.token_ids:
            raise ValueError(
                f"its token ids for a probe text differ from those of {reference.library} ({len(encoding.ids)} "
                f"against {len(sample.token_ids)} tokens), so one of these is not supported: "
                f"{reference.tokenizer_settings}"
            )
        sequences.append(build_sequence(encoding))
    return sequences


def _run_text_module(modules: EncoderModules, sequence: np.ndarray, length: int) -> np.ndarray:
    batch = pad_sequences([sequence], length, modules.spec.pad_token_id)
    token_ids, token_type_ids, attention_mask = torch.from_numpy(batch)
    token_embeddings = modules.embedding_table[token_ids]
    output: np.ndarray = modules.text_module(token_embeddings, token_type_ids, attention_mask)[0].numpy()
    return output


def _verify_outputs(
    modules: EncoderModules, sequences: list[np.ndarray], expected_outputs: np.ndarray, library: str
) -> None:
    tolerance = _FLOAT32_TOLERANCE * np.linalg.norm(expected_outputs, axis=1).max()
    for sequence, expected_output in zip(sequences, expected_outputs, strict=True):
        output = _run_text_module(modules, sequence, length=sequence.shape[1])
        if output.shape != expected_output.shape:
            raise ValueError(f"its output has {output.size} dimensions, and {expected_output.size} in {library}")
        error = np.linalg.norm(output - expected_output)
        if not error <= tolerance:
            raise ValueError(
                f"its output for a probe text differs from that of {library} by {error:.3g} (the limit is "
                f"{tolerance:.3g}): {_diagnose_output_mismatch(modules, sequence)}"
            )
        _verify_padding_invariance(modules, sequence, output, tolerance)


def _verify_padding_invariance(
    modules: EncoderModules, sequence: np.ndarray, unpadded_output: np.ndarray, tolerance: float
) -> None:
    token_count = sequence.shape[1]
    padded_length = min(token_count + _PADDING_LENGTH, modules.spec.max_tokens)
    if padded_length == token_count:
        return
    error = np.linalg.norm(_run_text_module(modules, sequence, padded_length) - unpadded_output)
    if not error <= tolerance:
        class_name = type(modules.text_module.model).__name__
        raise ValueError(
            f"padding changes the output of {class_name} by {error:.3g}, so it would depend on the batch. "
            "Models that pool at the last position, such as decoders with a classification head, are not supported"
        )


def _diagnose_output_mismatch(modules: EncoderModules, sequence: np.ndarray) -> str:
    model = modules.text_module.model
    embedding_class = type(model.get_input_embeddings())
    if embedding_class is not nn.Embedding:
        return f"its input embedding layer is a {embedding_class.__name__}, not a plain lookup table"
    _, token_type_ids = sequence
    if token_type_ids.any():
        return "its tokenizer's model_input_names may omit token_type_ids, or a saved setting is not supported"
    return f"{type(model).__name__} needs input_ids, or a setting in sentence_bert_config.json is not supported"


def _verify_image(modules: EncoderModules, expected_embedding: np.ndarray) -> np.ndarray:
    """Compare the probe image's embedding with the reference's, and return its preprocessed pixels."""
    assert modules.vision_module
    pixels = modules.spec.resize_image(_create_image())[None]
    embedding = modules.vision_module(torch.tensor(pixels)).numpy()
    error = np.linalg.norm(embedding - expected_embedding)
    if not error <= _FLOAT32_TOLERANCE:
        raise ValueError(
            f"its embedding of a probe image differs from that of transformers by {error:.3g}: of its image "
            "processor's settings, only resample, image_mean and image_std are supported"
        )
    return pixels
