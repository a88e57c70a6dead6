"""Loads a transformers processor, and prepares its chat template and input images."""

import logging
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

from sightrank.documents.lazy_image import LazyImage
from sightrank.vlm.chat import ChatTokenizer, Message

_transformers_logger = logging.getLogger("transformers.processing_utils")

_MAX_ASPECT_RATIO = 100  # Qwen's processors reject an aspect ratio above 200
_MIN_SIDE_PIXELS = 4  # processors take a side of 1 or 3 pixels for the channel axis


def load_processor(directory: Path) -> Any:
    """Load the processor of the checkpoint in `directory`, without its video processor, which needs torchvision."""
    config = transformers.AutoConfig.from_pretrained(directory)
    # SmolVLM2's processor tiles images as SmolVLM's does, but its constructor requires an extra package for video.
    if config.model_type == "smolvlm":
        return transformers.Idefics3Processor.from_pretrained(directory)

    processor_class = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if processor_class is None or "video_processor" not in processor_class.get_attributes():
        return transformers.AutoProcessor.from_pretrained(directory)
    return _load_processor_without_video(processor_class, directory)


def _load_processor_without_video(processor_class: Any, directory: Path) -> Any:
    class ProcessorWithoutVideo(processor_class):  # type: ignore[misc]
        def check_argument_for_proper_class(self, name: str, component: object) -> Any:
            if component is None:
                return None
            return super().check_argument_for_proper_class(name, component)

    loaders = {
        "image_processor": transformers.AutoImageProcessor,
        "tokenizer": transformers.AutoTokenizer,
        "feature_extractor": transformers.AutoFeatureExtractor,
    }
    components = []
    for name in processor_class.get_attributes():
        components.append(loaders[name].from_pretrained(directory) if name in loaders else None)

    processor_config = processor_class.get_processor_dict(directory)[0]
    return ProcessorWithoutVideo.from_args_and_dict(components, processor_config)


def build_chat_tokenizer(processor: Any) -> ChatTokenizer:
    """Build a `ChatTokenizer` that applies the processor's chat template with thinking disabled."""

    def apply_template(messages: list[Message], add_generation_prompt: bool) -> str:
        # One filter object for each call, so that a thread never removes the filter of another.
        def should_log(record: logging.LogRecord) -> bool:
            # transformers warns about `processor_kwargs` if the template doesn't use `enable_thinking`.
            return "processor_kwargs" not in record.getMessage()

        _transformers_logger.addFilter(should_log)
        try:
            text: str = processor.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, enable_thinking=False
            )
            return text
        finally:
            _transformers_logger.removeFilter(should_log)

    return ChatTokenizer(apply_template, processor.tokenizer.backend_tokenizer.to_str())


def load_input_image(image: LazyImage, max_side: int | None) -> Image.Image:
    """Decode `image` for a processor: downscale it to `max_side`, and stretch a side that is too short."""
    if image.has_fixed_size:
        return image.load()

    decoded_image = image.load_downscaled(max_side) if max_side else image.load()
    min_side = max(_MIN_SIDE_PIXELS, max(decoded_image.size) // _MAX_ASPECT_RATIO)
    return decoded_image.resize((max(decoded_image.width, min_side), max(decoded_image.height, min_side)))
