"""Loads a VLM's checkpoint with transformers."""

from pathlib import Path
from typing import Any

import transformers

from sightrank.errors import require_extra
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.runtime.loading import guard_model_loading, load_complete_model, select_dtype
from sightrank.vlm.processors import load_processor

# Before transformers 4.52, Qwen2-VL had no module between the model and its vision and language parts.
_LEGACY_KEY_MAPPING = {
    r"^visual\.": "model.visual.",
    r"^model\.(?=layers\.|embed_tokens\.)": "model.language_model.",
}


def load_vlm(checkpoint: Checkpoint, device: str, dtype: str) -> tuple[Any, Any]:
    """Load a checkpoint's processor and model.

    Args:
        checkpoint: If it is a LoRA, it is merged into its base model.
        device: A torch device.
        dtype: The name of a torch dtype, "auto" for the best one on `device`, or "stored" for the checkpoint's.

    Returns:
        The processor, and the model in evaluation mode with frozen parameters.

    Raises:
        ModelError: The checkpoint can't be loaded on `device`.
    """
    if checkpoint.lora_directory:
        with require_extra("lora"):
            import peft  # noqa: F401

    with guard_model_loading(checkpoint.name, device):
        processor = load_processor(checkpoint.directory)
        if dtype == "auto":
            dtype = select_dtype(device)
        model = load_complete_model(transformers.AutoModelForImageTextToText, checkpoint.directory, dtype)
        if checkpoint.lora_directory:
            model = _merge_peft_lora(model, checkpoint.lora_directory)
        return processor, model.to(device).eval().requires_grad_(False)


def _merge_peft_lora(model: Any, lora_directory: Path) -> Any:
    import peft

    key_mapping = dict(_LEGACY_KEY_MAPPING) if hasattr(model.base_model, "language_model") else {}
    peft_model = peft.PeftModel.from_pretrained(model, lora_directory, key_mapping=key_mapping)

    # peft silently ignores a tensor that matches no layer, and the base model would then do the ranking.
    saved_tensors = peft.load_peft_weights(str(lora_directory), "cpu", key_mapping=key_mapping)
    loaded_tensors = peft.get_peft_model_state_dict(peft_model, save_embedding_layers=True)
    unmatched_keys = saved_tensors.keys() - loaded_tensors.keys()
    if unmatched_keys:
        raise ValueError(
            f"its LoRA has {len(unmatched_keys)} tensors that fit no layer of the base model, "
            f"including {min(unmatched_keys)!r}"
        )
    return peft_model.merge_and_unload()


def check_model_support(name: str, directory: Path) -> None:
    """Raise `ModelError` if the model can't run. Only configuration files are read, so no weights are downloaded."""
    with guard_model_loading(name, "this machine"):
        config = transformers.AutoConfig.from_pretrained(directory)
        if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise ValueError(f"its model_type {config.model_type!r} is not a vision-language model")
        load_processor(directory)
