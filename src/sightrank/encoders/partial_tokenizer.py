"""Tokenizes a few texts without loading the whole vocabulary, which takes seconds and hundreds of megabytes.

BPE and Unigram emit only tokens that are substrings of a word, and pass only through such tokens. So a tokenizer whose
vocabulary has just those gives the same result as the whole one.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from sightrank.encoders.engine import TextInput, TokenizedInput, list_texts, tokenize_inputs
from sightrank.encoders.spec import EncoderSpec

# The files in a compiled encoder's directory. Their names are a stored format.
_VOCABULARY_FILE_NAME = "vocabulary.json"
_MERGES_FILE_NAME = "merges.int32"  # for BPE, the ids of each merge's two parts and of its result
_SCORES_FILE_NAME = "scores.float64"  # for Unigram

_BYTE_TOKENS = [f"<0x{value:02X}>" for value in range(256)]


def write_vocabulary(definition: Mapping[str, Any], directory: Path) -> None:
    """Write the files of a `PartialTokenizer`.

    Args:
        definition: The content of a tokenizer.json. Its model is Unigram, or BPE without a subword prefix or suffix.
        directory: The output directory.
    """
    model = dict(definition["model"])
    vocabulary = model.pop("vocab")
    if model["type"] == "Unigram":
        tokens = [token for token, _ in vocabulary]
        scores = np.array([score for _, score in vocabulary], np.float64)
        scores.tofile(directory / _SCORES_FILE_NAME)
        # The score of an unknown character is derived from the lowest one.
        required_tokens = [tokens[model["unk_id"]], tokens[scores.argmin()]]
    else:
        tokens = sorted(vocabulary, key=vocabulary.get)
        merges = [
            (vocabulary[left], vocabulary[right], vocabulary[left + right]) for left, right in model.pop("merges")
        ]
        np.array(merges, np.int32).tofile(directory / _MERGES_FILE_NAME)
        required_tokens = [model["unk_token"]] if model["unk_token"] else []
    if model.get("byte_fallback"):
        required_tokens += _BYTE_TOKENS

    record = {
        "template": {**definition, "model": model, "added_tokens": []},
        "tokens": tokens,
        "max_token_length": max(map(len, tokens)),
        "required_tokens": required_tokens,
        "added_tokens": [token["content"] for token in definition["added_tokens"] if not token["special"]],
    }
    (directory / _VOCABULARY_FILE_NAME).write_bytes(json.dumps(record, ensure_ascii=False).encode())


class PartialTokenizer:
    """A tokenizer that builds, for each call, a vocabulary of the tokens that its inputs contain.

    Args:
        read_file: Returns the content of a file that `write_vocabulary` wrote, by its name.
        spec: The truncation and the padding.
    """

    def __init__(self, read_file: Callable[[str], bytes], spec: EncoderSpec) -> None:
        record = json.loads(read_file(_VOCABULARY_FILE_NAME))
        self._spec = spec
        self._template = record["template"]
        self._tokens: list[str] = record["tokens"]
        self._ids_by_token = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        self._max_token_length: int = record["max_token_length"]
        self._required_tokens: list[str] = record["required_tokens"]
        self._added_tokens: list[str] = record["added_tokens"]

        self._is_unigram = self._template["model"]["type"] == "Unigram"
        if self._is_unigram:
            self._scores = np.frombuffer(read_file(_SCORES_FILE_NAME), np.float64)
        else:
            self._merges = np.frombuffer(read_file(_MERGES_FILE_NAME), np.int32).reshape(-1, 3)
        self._word_splitter = self._build_tokenizer(self._find_token_ids([]))

    def tokenize(self, inputs: Sequence[TextInput]) -> list[TokenizedInput] | None:
        """Return what the whole tokenizer would, or None if a text has an added token, which changes its words."""
        words: set[str] = set()
        for text in set(list_texts(inputs)):
            normalizer = self._word_splitter.normalizer
            normalized_text = normalizer.normalize_str(text) if normalizer else text
            if any(token in text or token in normalized_text for token in self._added_tokens):
                return None
            words.update(word for word, _ in self._word_splitter.pre_tokenizer.pre_tokenize_str(normalized_text))

        token_ids = self._find_token_ids(words)
        return tokenize_inputs(self._build_tokenizer(token_ids), inputs, original_ids=token_ids)

    def _find_token_ids(self, words: Iterable[str]) -> np.ndarray:
        """Return, in ascending order, the ids of the required tokens and of the substrings of `words`."""
        tokens = self._ids_by_token.keys() & self._required_tokens
        for word in words:
            for length in range(1, min(len(word), self._max_token_length) + 1):
                substrings = [word[start : start + length] for start in range(len(word) - length + 1)]
                tokens |= self._ids_by_token.keys() & substrings
        return np.array(sorted(self._ids_by_token[token] for token in tokens), np.int64)

    def _build_tokenizer(self, token_ids: np.ndarray) -> Tokenizer:
        """Build a tokenizer in which each token's id is its index in `token_ids`."""
        model = dict(self._template["model"])
        tokens = [self._tokens[token_id] for token_id in token_ids.tolist()]
        if self._is_unigram:
            model["vocab"] = list(zip(tokens, self._scores[token_ids].tolist(), strict=True))
            model["unk_id"] = tokens.index(self._tokens[model["unk_id"]])
        else:
            model["vocab"] = {token: index for index, token in enumerate(tokens)}
            model["merges"] = self._select_merges(token_ids)

        # Through JSON, like the whole tokenizer, because its parser's rounding of scores breaks ties.
        tokenizer = Tokenizer.from_str(json.dumps({**self._template, "model": model}))
        self._spec.configure_tokenizer(tokenizer)
        return tokenizer

    def _select_merges(self, token_ids: np.ndarray) -> list[tuple[str, str]]:
        """Return the merges among `token_ids`, in their order of priority."""
        is_selected = np.zeros(len(self._tokens), bool)
        is_selected[token_ids] = True
        merges = self._merges[is_selected[self._merges[:, 2]]]
        merges = merges[is_selected[merges].all(1)]
        return [(self._tokens[left], self._tokens[right]) for left, right, _ in merges.tolist()]
