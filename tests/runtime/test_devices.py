"""The choice between compiled graphs and torch."""

import platform
from types import SimpleNamespace

import pytest

from sightrank.runtime.devices import should_compile


@pytest.mark.parametrize(
    ("architecture", "device", "dtype", "weight_bytes", "expected"),
    [
        pytest.param("x86_64", "cpu", "auto", 10**8, True, id="large_model"),
        pytest.param("x86_64", "cpu", "auto", 10**6, False, id="small_model"),
        pytest.param("x86_64", "cpu", "int8", 10**6, True, id="explicit_int8"),
        pytest.param("x86_64", "cpu", "float32", 10**8, False, id="explicit_float32"),
        pytest.param("x86_64", "cuda", "auto", 10**8, False, id="gpu"),
        pytest.param("arm64", "cpu", "auto", 10**8, False, id="arm_cpu"),
    ],
)
def test_should_compile_selects_engine(monkeypatch, architecture, device, dtype, weight_bytes, expected):
    monkeypatch.setattr(platform, "machine", lambda: architecture)
    checkpoint = SimpleNamespace(weight_bytes=weight_bytes)

    assert should_compile(checkpoint, device, dtype) is expected
