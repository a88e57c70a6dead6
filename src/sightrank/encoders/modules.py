"""Loads an encoder's transformers model, and wraps it in modules with plain tensor inputs that both engines run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn

from sightrank.encoders.config import MAX_TOKENS, EncoderConfig, read_encoder_config, read_json
from sightrank.encoders.spec import EncoderSpec, Role
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.runtime.loading import guard_model_loading, load_complete_model

_MAX_PIXEL_VALUE = 255


class TextModule(nn.Module):
    """A map from token embeddings to a unit-length embedding, or to a cross-encoder's logit."""

    def __init__(self, model: Any, pooling: str, truncate_dim: int | None = None) -> None:
        super().__init__()
        self.model = model
        self.pooling = pooling
        self.truncate_dim = truncate_dim

    def forward(self, token_embeddings: Tensor, token_type_ids: Tensor, attention_mask: Tensor) -> Tensor:
        if self.pooling == "siglip":
            return self._run_siglip(token_embeddings)

        model_inputs = {"inputs_embeds": token_embeddings, "attention_mask": attention_mask}
        if getattr(self.model.config, "type_vocab_size", 1) > 1:
            model_inputs["token_type_ids"] = token_type_ids
        output: Tensor = self.model(**model_inputs)[0].float()
        if self.pooling == "logit":
            return output

        if self.truncate_dim:
            output = output[..., : self.truncate_dim]
        return _normalize_embeddings(self._pool_tokens(output, attention_mask))

    def _run_siglip(self, token_embeddings: Tensor) -> Tensor:
        """Run without an attention mask, because SigLIP attends to its padding and pools at the last position."""
        hidden_states = self.model.encoder(self.model.embeddings(inputs_embeds=token_embeddings))[0]
        last_hidden_state = self.model.final_layer_norm(hidden_states[:, -1])
        return _normalize_embeddings(self.model.head(last_hidden_state))

    def _pool_tokens(self, hidden_states: Tensor, attention_mask: Tensor) -> Tensor:
        """Pool up to a scale factor, which normalization removes."""
        if self.pooling == "cls":
            return hidden_states[:, 0]

        token_weights = attention_mask
        if self.pooling == "lasttoken":
            is_last_or_padding = attention_mask.cumsum(1) == attention_mask.sum(1, keepdim=True)
            token_weights = attention_mask * is_last_or_padding
        return (hidden_states * token_weights[..., None]).sum(1)


class VisionModule(nn.Module):
    """A map from square uint8 images, in NHWC layout, to unit-length embeddings."""

    pixel_mean: Tensor
    pixel_scale: Tensor

    def __init__(self, model: Any, processor_settings: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        pixel_mean = _MAX_PIXEL_VALUE * torch.tensor(processor_settings["image_mean"])
        pixel_std = _MAX_PIXEL_VALUE * torch.tensor(processor_settings["image_std"])
        self.register_buffer("pixel_mean", pixel_mean)
        self.register_buffer("pixel_scale", 1 / pixel_std)

    def forward(self, images: Tensor) -> Tensor:
        pixel_values = (images.float() - self.pixel_mean) * self.pixel_scale
        pixel_values = pixel_values.permute(0, 3, 1, 2).to(self.model.head.probe.dtype)
        return _normalize_embeddings(self.model(pixel_values=pixel_values).pooler_output)


def _normalize_embeddings(embeddings: Tensor) -> Tensor:
    return nn.functional.normalize(embeddings.float(), dim=-1)


@dataclass
class EncoderModules:
    """An encoder that is loaded on the CPU."""

    spec: EncoderSpec
    tokenizer: Tokenizer  # not yet configured by `spec`
    embedding_table: Tensor  # most of the weights; a lookup needs no graph, so it is outside `text_module`
    text_module: TextModule
    vision_module: VisionModule | None = None


def load_modules(checkpoint: Checkpoint, role: Role, dtype: str) -> EncoderModules:
    """Load an encoder on the CPU.

    Args:
        checkpoint: The model.
        role: The encoder type to load it as.
        dtype: The name of a torch dtype, or "stored" for the checkpoint's.

    Returns:
        Its modules, in evaluation mode.

    Raises:
        ModelError: The checkpoint can't be loaded, or is not supported in `role`.
    """
    config = read_encoder_config(checkpoint, role)
    model_class = transformers.AutoModelForSequenceClassification if role == "cross" else transformers.AutoModel
    optional_prefix = "pooler." if role == "text" else None

    with guard_model_loading(checkpoint.name, "the CPU"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.directory, trust_remote_code=False)
        model = load_complete_model(model_class, checkpoint.directory, dtype, optional_prefix)
        model.eval().requires_grad_(False)
        if role == "picture":
            return _build_siglip_modules(checkpoint.directory, model, tokenizer)
        if role == "cross" and model.config.num_labels != 1:
            raise ValueError(f"a cross-encoder must have num_labels=1, not {model.config.num_labels}")
        return _build_text_modules(config, model, tokenizer)


def _build_text_modules(config: EncoderConfig, model: Any, tokenizer: Any) -> EncoderModules:
    embedding_layer = model.get_input_embeddings()
    embedding_table = embedding_layer.weight
    if config.scales_embeddings:  # the model does not scale inputs_embeds, so the table holds the scaled rows
        embedding_table.data = embedding_layer(torch.arange(len(embedding_table)))
    if config.do_lower_case:
        _add_lowercase_normalizer(tokenizer.backend_tokenizer)

    max_seq_length = config.max_seq_length or MAX_TOKENS
    spec = EncoderSpec(
        max_tokens=min(MAX_TOKENS, max_seq_length, tokenizer.model_max_length, model.config.max_position_embeddings),
        token_embedding_size=embedding_table.shape[1],
        pad_token_id=tokenizer.pad_token_id or 0,
        query_prompt=config.query_prompt,
        document_prompt=config.document_prompt,
    )
    text_module = TextModule(model, config.pooling, config.truncate_dim)
    return EncoderModules(spec, tokenizer.backend_tokenizer, embedding_table, text_module)


def _add_lowercase_normalizer(tokenizer: Tokenizer) -> None:
    steps = [normalizers.Lowercase()]
    if tokenizer.normalizer is not None:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)


def _build_siglip_modules(directory: Path, model: Any, tokenizer: Any) -> EncoderModules:
    config = model.config
    if config.model_type != "siglip":
        raise ValueError(f"an image encoder must be a fixed-resolution SigLIP, not model_type={config.model_type!r}")

    processor_settings = read_json(directory / "preprocessor_config.json")
    if not processor_settings:
        processor_settings = read_json(directory / "processor_config.json")["image_processor"]

    # For SigLIP 1, transformers uses SentencePiece, but the checkpoints have a tokenizer.json too.
    backend_tokenizer = getattr(tokenizer, "backend_tokenizer", None)
    if backend_tokenizer is None:
        backend_tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))

    embedding_table = model.text_model.embeddings.token_embedding.weight
    spec = EncoderSpec(
        max_tokens=config.text_config.max_position_embeddings,
        token_embedding_size=embedding_table.shape[1],
        pad_token_id=tokenizer.pad_token_id,
        image_size=config.vision_config.image_size,
        resample_filter=processor_settings["resample"],
        logit_scale=float(model.logit_scale.exp()),
        logit_bias=float(model.logit_bias),
    )
    text_module = TextModule(model.text_model, "siglip")
    vision_module = VisionModule(model.vision_model, processor_settings)
    return EncoderModules(spec, backend_tokenizer, embedding_table, text_module, vision_module)
