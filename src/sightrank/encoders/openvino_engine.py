"""The encoders' int8 engine for x86 CPUs."""

import json
import math
import mmap
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from sightrank._util.digests import hash_values
from sightrank._util.memory import release_pages, trim_heap
from sightrank.encoders.config import read_encoder_config
from sightrank.encoders.engine import TextInput, TokenizedInput, list_texts, pad_sequences, tokenize_inputs
from sightrank.encoders.native.support import has_native_graph
from sightrank.encoders.partial_tokenizer import PartialTokenizer
from sightrank.encoders.spec import EncoderSpec, Role
from sightrank.errors import translate_model_errors
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.runtime.graphs import (
    Graph,
    get_compilation_target,
    get_weight_levels,
    is_default_precision_float32,
    run_exporter,
)
from sightrank.runtime.model_cache import CompiledModel

# Increment it when the graphs' outputs change by more than their int8 rounding. Cached embeddings then get new keys.
_NUMERICS_VERSION = 1
_EXPORT_VERSION = 3  # increment it when a change to modules, export or runtime.export alters the exported files
_NATIVE_EXPORT_VERSION = 2  # likewise, for a change to native or partial_tokenizer
_PROBE_VERSION = 1  # increment it when config or probe accept other models; named encoders are then verified again
_LENGTH_MULTIPLE = 32  # sequences are padded to a multiple of it, because each new length compiles new kernels
# Each input runs alone on one stream. That is as fast as batching, and makes its output independent of the batch.
_MAX_STREAMS = 8
_MAX_PARTIAL_CHARACTERS = 100_000  # tokenizing this much with a PartialTokenizer costs as much as loading the whole one

# The files of a compiled encoder. Their names are a stored format.
SPEC_FILE_NAME = "spec.json"
TOKENIZER_FILE_NAME = "tokenizer.json"
EMBEDDING_TABLE_FILE_NAME = "table.float16"
_TEXT_GRAPH_NAME = "reader"
_VISION_GRAPH_NAME = "tower"
TEXT_GRAPH_FILE_NAME = f"{_TEXT_GRAPH_NAME}.blob"
VISION_GRAPH_FILE_NAME = f"{_VISION_GRAPH_NAME}.blob"

# On flat-colour images, bfloat16 in SigLIP's first layer adds more error than int8 does in the whole model.
VISION_PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32"}


class OpenVinoEngine:
    """An `Engine` on compiled graphs.

    With `verify`, the exporter runs the probe, so compiled files exist only for an encoder that passed it. Without
    it, the encoder is a default one, whose graphs are built by `native`.
    """

    dtype = "int8"

    def __init__(self, checkpoint: Checkpoint, role: Role, *, verify: bool) -> None:
        self.name = f"openvino-int8-{get_weight_levels()}-{_NUMERICS_VERSION}"
        self.legacy_name: str | None = None
        if role == "picture" and not is_default_precision_float32():  # only then VISION_PROPERTIES changes outputs
            self.legacy_name = self.name
            self.name += "-f32"

        key_parts = [checkpoint.revision, role, self.name, _EXPORT_VERSION, *get_compilation_target()]
        if verify:
            key_parts += [_PROBE_VERSION, read_encoder_config(checkpoint, role).pooling]
        is_native = not verify and has_native_graph(checkpoint, role)
        if is_native:
            key_parts += ["native", _NATIVE_EXPORT_VERSION]
            compile_encoder = partial(_compile_native_encoder, checkpoint, role)
        else:
            compile_encoder = partial(_compile_traced_encoder, checkpoint, role, verify)
        self._compiled_model = CompiledModel(hash_values(*key_parts), compile_encoder)
        self._compiled_model.build_if_missing()

        self.spec = EncoderSpec.from_dict(json.loads(self._read_file(SPEC_FILE_NAME)))
        self._text_graph = Graph(self._compiled_model, _TEXT_GRAPH_NAME, {}, _MAX_STREAMS)
        self._vision_graph = Graph(self._compiled_model, _VISION_GRAPH_NAME, VISION_PROPERTIES, _MAX_STREAMS)
        self._remaining_partial_characters = _MAX_PARTIAL_CHARACTERS if is_native else 0

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_buffer(self._read_file(TOKENIZER_FILE_NAME))
        self.spec.configure_tokenizer(tokenizer)
        self._remaining_partial_characters = 0
        vars(self).pop("_partial_tokenizer", None)
        trim_heap()
        return tokenizer

    def tokenize(self, inputs: Sequence[TextInput]) -> list[TokenizedInput]:
        if not inputs:
            return []
        self._remaining_partial_characters -= sum(map(len, list_texts(inputs)))
        tokenized_inputs = None
        if self._remaining_partial_characters > 0:
            tokenized_inputs = self._partial_tokenizer.tokenize(inputs)
        return tokenized_inputs or tokenize_inputs(self.tokenizer, inputs)

    def encode_tokens(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        embedding_table = np.frombuffer(self._table_mapping, np.float16).reshape(-1, self.spec.token_embedding_size)
        # The longest run first, so that the streams finish at about the same time.
        order = np.argsort([-sequence.shape[1] for sequence in sequences], kind="stable")
        batches = (build_text_graph_inputs(sequences[index], embedding_table, self.spec) for index in order)
        with translate_model_errors():
            outputs = np.concatenate([output for (output,) in self._text_graph.run(batches)])
        release_pages(self._table_mapping)
        return outputs[np.argsort(order)]

    def encode_pixels(self, images: Sequence[np.ndarray]) -> np.ndarray:
        batches = ([image[None]] for image in images)
        with translate_model_errors():
            return np.concatenate([output for (output,) in self._vision_graph.run(batches)])

    @cached_property
    def _partial_tokenizer(self) -> PartialTokenizer:
        return PartialTokenizer(self._read_file, self.spec)

    @cached_property
    def _table_mapping(self) -> mmap.mmap:
        mapping = self._compiled_model.map_file(EMBEDDING_TABLE_FILE_NAME)
        release_pages(mapping)  # a checksum makes every page resident
        return mapping

    def _read_file(self, file_name: str) -> bytes:
        return self._compiled_model.map_file(file_name)[:]


def build_text_graph_inputs(sequence: np.ndarray, embedding_table: np.ndarray, spec: EncoderSpec) -> list[np.ndarray]:
    """Return the token embeddings, token type ids and attention mask of one sequence, as a padded batch of 1."""
    rounded_length = math.ceil(sequence.shape[1] / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
    length = min(rounded_length, spec.max_tokens)
    token_ids, token_type_ids, attention_mask = pad_sequences([sequence], length, spec.pad_token_id)
    return [embedding_table[token_ids].astype(np.float32), token_type_ids, attention_mask]


def _compile_native_encoder(checkpoint: Checkpoint, role: Role, output_directory: Path) -> None:
    arguments = (checkpoint.directory, role, output_directory)
    run_exporter("sightrank.encoders.native.export", arguments, checkpoint.name, _count_graphs(role))


def _compile_traced_encoder(checkpoint: Checkpoint, role: Role, verify: bool, output_directory: Path) -> None:
    arguments = (checkpoint.directory, checkpoint.name, role, verify, output_directory)
    run_exporter("sightrank.encoders.export", arguments, checkpoint.name, _count_graphs(role))


def _count_graphs(role: Role) -> int:
    return 2 if role == "picture" else 1
