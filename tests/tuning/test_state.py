"""The stored training state."""

import json

import numpy as np
import safetensors.numpy

from sightrank.tuning.state import load_state


def test_version_1_state_opens(tmp_path):
    """The file is written without sightrank, so that a change to its writer can't change the format."""
    record = {
        "settings": "s",
        "step": 7,
        "seconds": 1.5,
        "width": 5,
        "accuracy": 0.5,
        "validated": 3,
        "before": None,
        "best": None,
        "arrays": {},
    }
    tensors = {"weights/head.bias": np.array([3, 3, 1, 1], np.float32)}
    safetensors.numpy.save_file(tensors, tmp_path / "training.safetensors", {"state-1": json.dumps(record)})

    state = load_state(tmp_path)

    assert state.step == 7
    assert state.array_groups["weights"]["head.bias"][0] == 3
