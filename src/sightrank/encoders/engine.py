"""The interface of an engine that runs an encoder, and the layout of its token inputs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from tokenizers import Encoding, Tokenizer

from sightrank._util.threads import get_thread_count
from sightrank.encoders.spec import EncoderSpec

type TextInput = str | tuple[str, str]  # a cross-encoder takes a query and a passage


@dataclass(frozen=True)
class TokenizedInput:
    """The result of `build_sequence` for one input, and its number of tokens without padding."""

    sequence: np.ndarray
    token_count: int


class Engine(Protocol):
    """A runtime for the modules of `modules.py`. An input's result does not depend on the rest of its batch."""

    spec: EncoderSpec
    dtype: str
    name: str  # part of cache keys, so it identifies everything about the engine that affects its outputs
    legacy_name: str | None  # its name in 0.3.0, if that differs

    @property
    def tokenizer(self) -> Tokenizer: ...

    def tokenize(self, inputs: Sequence[TextInput]) -> list[TokenizedInput]:
        """Return what `tokenizer` gives for each input. It may avoid loading that."""

    def encode_tokens(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        """Return a row for each result of `build_sequence`: an embedding, or a cross-encoder's logit."""

    def encode_pixels(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return an embedding for each result of `spec.resize_image`."""


def list_texts(inputs: Sequence[TextInput]) -> list[str]:
    """Return the texts of `inputs`, with both of each pair."""
    texts: list[str] = []
    for text_input in inputs:
        texts += [text_input] if isinstance(text_input, str) else text_input
    return texts


def tokenize_inputs(
    tokenizer: Tokenizer, inputs: Sequence[TextInput], original_ids: np.ndarray | None = None
) -> list[TokenizedInput]:
    """Tokenize `inputs`. `original_ids` maps the ids of `tokenizer`'s vocabulary, but not those of special tokens."""
    if get_thread_count() >= (os.process_cpu_count() or 1):
        encodings = tokenizer.encode_batch_fast(list(inputs))
    else:  # the library's thread pool has a thread for every CPU
        encodings = [tokenizer.encode_batch_fast([text_input])[0] for text_input in inputs]

    tokenized_inputs = []
    for encoding in encodings:
        sequence = build_sequence(encoding)
        if original_ids is not None:
            is_text_token = np.array(encoding.special_tokens_mask) == 0
            sequence[0, is_text_token] = original_ids[sequence[0, is_text_token]]
        tokenized_inputs.append(TokenizedInput(sequence, sum(encoding.attention_mask)))
    return tokenized_inputs


def build_sequence(encoding: Encoding) -> np.ndarray:
    """Stack the token ids and the token type ids into an array of shape (2, token count)."""
    return np.array([encoding.ids, encoding.type_ids])


def pad_sequences(sequences: Sequence[np.ndarray], length: int, pad_token_id: int) -> np.ndarray:
    """Return the token ids, token type ids and attention mask, in an array of shape (3, len(sequences), length)."""
    batch = np.zeros((3, len(sequences), length), np.int64)
    token_ids, token_type_ids, attention_mask = batch
    token_ids[:] = pad_token_id
    for index, sequence in enumerate(sequences):
        token_count = sequence.shape[1]
        token_ids[index, :token_count] = sequence[0]
        token_type_ids[index, :token_count] = sequence[1]
        attention_mask[index, :token_count] = 1
    return batch
