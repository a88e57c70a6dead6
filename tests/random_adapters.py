"""Adapters with random weights, for the tiny models."""

import json
from dataclasses import replace

import numpy as np

from sightrank import Reranker
from sightrank.readouts.base import YES_NO_LABELS
from sightrank.readouts.pointwise import PointwiseReadout
from sightrank.runtime.checkpoint import find_checkpoint
from sightrank.tuning.lora_model import LoraModel
from sightrank.vlm.adapter import Adapter

TUNED_PAIR_TYPES = ("photo", "text")


def write_random_adapter(model_directory, output_directory):
    """Write an adapter with large random weights, and return the `LoraModel` that has the same ones."""
    checkpoint = find_checkpoint(model_directory)
    reranker = Reranker(model_directory, readout="pointwise", dtype="float32", detail=128)
    model = LoraModel(reranker.components.ranker.backend, checkpoint, YES_NO_LABELS, adapts_mlp=True)

    rng = np.random.default_rng(0)
    random_arrays = {}
    for name, array in model.export_arrays().items():
        random_arrays[name] = rng.normal(0, 0.06, array.shape).astype(array.dtype)
    model.load_arrays(random_arrays)

    adapter = Adapter(
        model=checkpoint.name,
        revision=checkpoint.revision,
        fingerprint=checkpoint.fingerprint,
        readout="pointwise",
        prompt=PointwiseReadout().prompt_name,
        pair_types=TUNED_PAIR_TYPES,
        arrays=model.export_arrays(),
    )
    calibration = PointwiseReadout().calibration.adapt_to_models({}, is_same_vlm=True)
    calibration_json = replace(calibration, adapter=adapter.digest).to_json()
    replace(adapter, calibration=json.loads(calibration_json)).save(output_directory)
    return model
