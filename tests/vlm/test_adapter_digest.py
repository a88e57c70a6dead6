"""The digest of a loaded adapter, which must not depend on how safetensors serializes arrays."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from sightrank.vlm.adapter import Adapter, load_adapter, read_manifest


@pytest.fixture
def adapter_directory(tmp_path, monkeypatch):
    """A saved adapter. Afterwards, safetensors serializes differently, as another release may."""
    arrays = {"head.bias": np.zeros(2, np.float32)}
    Adapter("model", "revision", "fingerprint", "pointwise", "prompt", ("page",), arrays).save(tmp_path)

    serialize = safetensors.numpy.save
    monkeypatch.setattr(safetensors.numpy, "save", lambda arrays: serialize(arrays, metadata={"release": "other"}))
    return tmp_path


def test_loaded_adapter_has_manifest_digest(adapter_directory):
    adapter = load_adapter(adapter_directory)

    assert adapter.digest == read_manifest(adapter_directory)["sha256"]


def test_with_pair_types_preserves_digest(adapter_directory):
    adapter = load_adapter(adapter_directory).with_pair_types(("photo",))

    assert adapter.pair_types == ("photo",)
    assert adapter.digest == read_manifest(adapter_directory)["sha256"]


def test_saving_with_new_calibration_preserves_digest(adapter_directory):
    expected_digest = read_manifest(adapter_directory)["sha256"]

    replace(load_adapter(adapter_directory), calibration={"version": 3}).save(adapter_directory)

    assert load_adapter(adapter_directory).digest == expected_digest
