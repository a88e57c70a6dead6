"""The int8 engine for x86 CPUs. Once a checkpoint is compiled, it needs neither torch nor transformers."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sightrank._util.digests import hash_values
from sightrank.errors import translate_model_errors
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.runtime.graphs import Graph, get_compilation_target, get_weight_levels, run_exporter
from sightrank.runtime.model_cache import CompiledModel
from sightrank.vlm.adapter import Adapter
from sightrank.vlm.smolvlm.config import SmolVlmConfig
from sightrank.vlm.smolvlm.engine import SmolVlmEngine

# Increment it when the graphs' results change. Cached image embeddings and prefixes then get new keys.
_NUMERICS_VERSION = 1
# Increment it when a change to `modules`, `export` or `runtime.export` alters the exported files.
_EXPORT_VERSION = 4

# These values name files in a compiled model's directory.
CONFIG_FILE_NAME = "spec.json"
VISION_ENCODER_GRAPH = "tower"
DECODER_GRAPH = "decoder"
LM_HEAD_GRAPH = "head"
ADAPTER_DECODER_GRAPH = "tuned"  # a second decoder, with an adapter merged into its weights

# OpenVINO caches kernels for each input shape. At its default capacity they take 0.7 GB.
_DECODER_PROPERTIES = {"CPU_RUNTIME_CACHE_CAPACITY": "1000"}
_VISION_STREAM_COUNT = 2  # two tiles in parallel are a sixth faster than in sequence
GRAPH_PROPERTIES: dict[str, dict[str, str]] = {
    VISION_ENCODER_GRAPH: {},
    DECODER_GRAPH: _DECODER_PROPERTIES,
    LM_HEAD_GRAPH: {"INFERENCE_PRECISION_HINT": "f32"},
    ADAPTER_DECODER_GRAPH: _DECODER_PROPERTIES,
}


class OpenVinoEngine(SmolVlmEngine):
    """SmolVLM as compiled graphs. The constructor compiles the base model, and an adapter's first use the adapter."""

    xp: Any = np
    device = "cpu"
    dtype = "int8"
    max_vision_batch_cost = 4
    max_batch_tokens = 1280  # 16 photos make one batch

    def __init__(self, checkpoint: Checkpoint, adapter: Adapter | None) -> None:
        self.name = _get_engine_name()
        base_model = _locate_compiled_model(checkpoint, None)
        adapted_model = _locate_compiled_model(checkpoint, adapter) if adapter else base_model
        base_model.build_if_missing()

        self._graphs: dict[str, Graph] = {}
        for graph_name, properties in GRAPH_PROPERTIES.items():
            compiled_model = adapted_model if graph_name == ADAPTER_DECODER_GRAPH else base_model
            max_streams = _VISION_STREAM_COUNT if graph_name == VISION_ENCODER_GRAPH else 1
            self._graphs[graph_name] = Graph(compiled_model, graph_name, properties, max_streams)

        record = json.loads(base_model.map_file(CONFIG_FILE_NAME)[:])
        self.config = SmolVlmConfig.from_dict(record["spec"])
        codes_shape = record["empty_shape"]
        scales_shape = [*codes_shape[:-1], 1]
        self.empty_kv_cache = (np.zeros(codes_shape, np.int8), np.zeros(scales_shape, np.float32))

    def use_device(self) -> AbstractContextManager[None]:
        return translate_model_errors()  # NumPy needs no lock, and each graph has one

    def run_vision_encoder(self, tiles: np.ndarray) -> np.ndarray:
        outputs = self._graphs[VISION_ENCODER_GRAPH].run([tile[None]] for tile in tiles)
        return np.concatenate([embeddings for (embeddings,) in outputs]).astype(np.float16)

    def run_lm_head(self, hidden_states: np.ndarray, target_ids: np.ndarray) -> np.ndarray:
        (logprobs,) = self._run_graph(LM_HEAD_GRAPH, [hidden_states, target_ids])
        return logprobs

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def from_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def _call_decoder(self, inputs: Sequence[np.ndarray], uses_adapter: bool) -> Sequence[np.ndarray]:
        token_ids, image_embeddings, *other_inputs = inputs
        graph_name = ADAPTER_DECODER_GRAPH if uses_adapter else DECODER_GRAPH
        return self._run_graph(graph_name, [token_ids, image_embeddings.astype(np.float32), *other_inputs])

    def _run_graph(self, graph_name: str, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        return self._graphs[graph_name].run([inputs])[0]


def is_compiled(checkpoint: Checkpoint) -> bool:
    """Return whether the engine can run `checkpoint`, without an adapter, before compiling anything."""
    return _locate_compiled_model(checkpoint, None).is_built()


def _get_engine_name() -> str:
    return f"openvino-int8-{get_weight_levels()}-{_NUMERICS_VERSION}"


def _locate_compiled_model(checkpoint: Checkpoint, adapter: Adapter | None) -> CompiledModel:
    key_values = [checkpoint.revision, _get_engine_name(), _EXPORT_VERSION, *get_compilation_target()]
    if adapter:
        key_values.append(adapter.digest)
    return CompiledModel(hash_values(*key_values), partial(_export_graphs, checkpoint, adapter))


def _export_graphs(checkpoint: Checkpoint, adapter: Adapter | None, output_directory: Path) -> None:
    """Export the base model's three graphs, or the decoder alone if there is an adapter."""
    if adapter:
        # The exporter reads this copy, because a concurrent `sightrank tune` may replace the user's files.
        adapter.save(output_directory)
        description = "the adapter"
        graph_count = 1
    else:
        description = "the model"
        graph_count = 3

    checkpoint_directory = checkpoint.lora_directory or checkpoint.directory
    run_exporter("sightrank.vlm.smolvlm.export", (checkpoint_directory, output_directory), description, graph_count)
