"""The systems that sightrank is compared with.

Each has `workloads`, the sets that it can rank; `load_candidates`, which is not timed; and `score_candidates`, which
is timed and returns a score for each candidate.
"""

import io
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image

from sightrank import DEFAULT_MODEL
from sightrank.documents.extracted_text import ExtractedText
from sightrank.documents.inputs import Content, Input, parse_content
from sightrank.documents.lazy_image import TilesOnlyImage, encode_jpeg
from sightrank.encoders.selection import DEFAULT_ENCODERS
from sightrank.readouts.paper import CHOICE_LABELS, DEFAULT_INSTRUCTION
from sightrank.runtime.checkpoint import find_checkpoint
from sightrank.runtime.loading import select_dtype
from sightrank.vlm.loading import load_vlm
from sightrank.vlm.smolvlm.tiling import ImageTiler, stack_tiles

# In pixels, as under sightrank's defaults.
MAX_SIDE = 1024
TILE_SIZE = 512
VLM_BATCH_SIZE = 4
SIGLIP_TEXT_TOKENS = 64
PEER_DTYPE = select_dtype("cpu")  # emulated bfloat16 would make a peer many times slower

# sentence_transformers is imported on demand, so that it adds to the peak memory only of the peers that use it.


def attach_text_layers(candidates: Sequence[Input]) -> list[Content]:
    """Parse the candidates, with each page's text layer as its extracted text."""
    contents = []
    for candidate in candidates:
        content = parse_content(candidate, "a candidate")
        extracted_texts = tuple(ExtractedText(image.text) for image in content.images)
        contents.append(Content(content.text, content.images, extracted_texts))
    return contents


class VlmPeer:
    """The default VLM's weights, on the tiles that sightrank would show it."""

    workloads = ("pages", "photos")
    max_trial_count = 1  # a list takes minutes, and its time depends only on its number of tiles
    processor: Any

    def load_candidates(self, contents: Sequence[Content]) -> list[list[Image.Image]]:
        """Return each candidate's tiles, and stop the processor from resizing or splitting them."""
        self.processor.image_processor.do_image_splitting = False
        self.processor.image_processor.size = {"longest_edge": TILE_SIZE}
        tiler = ImageTiler(TILE_SIZE, self.processor.image_seq_len, MAX_SIDE)
        candidates = []
        for content in contents:
            tiles = stack_tiles([tiler.split_image(TilesOnlyImage(content.images[0]))])
            candidates.append([Image.fromarray(tile) for tile in tiles])
        return candidates


class PaperChoicePeer(VlmPeer):
    """The paper's choice readout, on plain transformers."""

    def __init__(self) -> None:
        self.processor, self._model = load_vlm(find_checkpoint(DEFAULT_MODEL), "cpu", PEER_DTYPE)

    @torch.inference_mode()
    def score_candidates(self, query: str, candidates: Sequence[list[Image.Image]]) -> list[float]:
        labels = CHOICE_LABELS[: len(candidates)]
        text = f"Instruction: {DEFAULT_INSTRUCTION}\nQuery:{query}\nCandidates:"
        for label, tiles in zip(labels, candidates, strict=True):
            text += f"\nCandidate {label}:" + "<image>" * len(tiles)
        text += "\nWhich candidate best matches the query, following the instruction? "
        text += f"Answer with the letter of the best candidate only (A-{labels[-1]})."
        messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
        prompt = self.processor.apply_chat_template(messages, add_generation_prompt=True)

        jpeg_images = [Image.open(io.BytesIO(encode_jpeg(tile))) for tiles in candidates for tile in tiles]
        inputs = self.processor(text=prompt, images=jpeg_images, return_tensors="pt")
        logits = self._model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1]
        label_ids = self.processor.tokenizer.convert_tokens_to_ids([f"Ġ{label}" for label in labels])
        return logits[label_ids].tolist()


class VlmCrossEncoderPeer(VlmPeer):
    """A yes/no readout in sentence-transformers' `CrossEncoder`."""

    # SmolVLM's template lacks the roles that CrossEncoder uses.
    CHAT_TEMPLATE = (
        "<|im_start|>User:{% for part in messages[1].content %}{{ part.text or '<image>' }}{% endfor %}"
        "Question: {{ messages[0].content[0].text }}\n"
        "Does the image match it? Yes or no.<end_of_utterance>\nAssistant:"
    )

    def __init__(self) -> None:
        from sentence_transformers import CrossEncoder
        from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

        model_directory = str(find_checkpoint(DEFAULT_MODEL).directory)
        module = Transformer(model_directory, transformer_task="any-to-any", model_kwargs={"dtype": PEER_DTYPE})
        self.processor = module.processor
        self.processor.chat_template = self.CHAT_TEMPLATE
        yes_id, no_id = self.processor.tokenizer.convert_tokens_to_ids(["ĠYes", "ĠNo"])
        self._encoder = CrossEncoder(modules=[module, LogitScore(yes_id, no_id)], device="cpu")

    def score_candidates(self, query: str, candidates: Sequence[list[Image.Image]]) -> list[float]:
        pairs = [(query, {"image": tiles}) for tiles in candidates]
        return self._encoder.predict(pairs, batch_size=VLM_BATCH_SIZE).tolist()


class TextCrossEncoderPeer:
    """mMiniLM in sentence-transformers, with its defaults except for the dtype. It gets a page's extracted text."""

    workloads = ("pages", "passages", "languages")
    max_trial_count = None

    def __init__(self) -> None:
        from sentence_transformers import CrossEncoder

        self._encoder = CrossEncoder(DEFAULT_ENCODERS["cross"], model_kwargs={"dtype": PEER_DTYPE})

    def load_candidates(self, contents: Sequence[Content]) -> list[str]:
        return [content.all_text for content in contents]

    def score_candidates(self, query: str, texts: Sequence[str]) -> list[float]:
        return self._encoder.predict([(query, text) for text in texts]).tolist()


class SiglipPeer:
    """SigLIP2 in transformers, on decoded images."""

    workloads = ("photos", "captions")
    max_trial_count = None

    def __init__(self) -> None:
        model_directory = find_checkpoint(DEFAULT_ENCODERS["picture"]).directory
        self._processor = transformers.AutoProcessor.from_pretrained(model_directory)
        self._model = transformers.AutoModel.from_pretrained(model_directory, dtype=PEER_DTYPE)

    def load_candidates(self, contents: Sequence[Content]) -> list[Image.Image | str]:
        return [content.images[0].load() if content.images else content.text for content in contents]

    @torch.inference_mode()
    def score_candidates(self, query: Image.Image | str, candidates: Sequence[Any]) -> list[float]:
        if isinstance(query, str):
            texts = [query]
            images = candidates
        else:
            texts = candidates
            images = [query]

        texts = [text.lower() for text in texts]
        inputs = self._processor(
            images, texts, padding="max_length", max_length=SIGLIP_TEXT_TOKENS, return_tensors="pt"
        )
        output = self._model(**inputs)
        return (output.image_embeds.float() @ output.text_embeds.float().T).flatten().tolist()


VLM_PEERS = {"The paper's recipe": PaperChoicePeer, "CrossEncoder": VlmCrossEncoderPeer}
SMALL_PEERS = {"mMiniLM": TextCrossEncoderPeer, "SigLIP2": SiglipPeer}
