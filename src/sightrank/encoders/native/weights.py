"""Reads a checkpoint's tensors without torch."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_HEADER_SIZE_BYTES = 8
_NUMPY_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # NumPy has no bfloat16, so it is read as integers


@dataclass(frozen=True)
class _StoredTensor:
    """The location of a tensor. It is read, since a mapped file would stay in the resident set."""

    path: Path
    offset: int  # in bytes
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Weights:
    """The tensors whose names start with `prefix`."""

    tensors: Mapping[str, _StoredTensor]
    prefix: str = ""

    def select_module(self, name: str) -> Weights:
        """Return the tensors of a submodule."""
        return Weights(self.tensors, f"{self.prefix}{name}.")

    def has_tensor(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[self.prefix + name].shape

    def read_tensor(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """Return consecutive `rows` of a tensor in float32. Raise `KeyError` if it is missing."""
        tensor = self.tensors[self.prefix + name]
        row_count, *row_shape = tensor.shape
        start, stop, _ = rows.indices(row_count)
        dtype = np.dtype(_NUMPY_DTYPES[tensor.dtype])
        row_size = math.prod(row_shape)
        offset = tensor.offset + start * row_size * dtype.itemsize
        array = np.fromfile(tensor.path, dtype, (stop - start) * row_size, offset=offset).reshape(-1, *row_shape)
        if tensor.dtype == "BF16":  # the upper half of a float32
            return (array.astype(np.uint32) << 16).view(np.float32)
        return array.astype(np.float32, copy=False)

    def read_affine(self, name: str) -> Affine:
        """Return the weight of a linear layer or a normalization, and its bias if it has one."""
        bias = self.read_tensor(f"{name}.bias") if self.has_tensor(f"{name}.bias") else None
        return Affine(self.read_tensor(f"{name}.weight"), bias)


@dataclass(frozen=True)
class Affine:
    """A layer's parameters. A linear layer's `weight` has a row for each output."""

    weight: np.ndarray
    bias: np.ndarray | None = None

    def split_outputs(self, part_count: int) -> list[Affine]:
        """Split a fused layer into layers with equally many outputs."""
        biases = [None] * part_count if self.bias is None else np.split(self.bias, part_count)
        return list(map(Affine, np.split(self.weight, part_count), biases, strict=True))

    def scale_outputs(self, factor: float) -> Affine:
        return Affine(self.weight * factor, None if self.bias is None else self.bias * factor)


def open_weights(directory: Path) -> Weights:
    """List the tensors of the safetensors files in `directory`. That library can't read bfloat16 without torch."""
    tensors = {}
    for path in sorted(directory.glob("*.safetensors")):
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(_HEADER_SIZE_BYTES), "little")
            header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = _HEADER_SIZE_BYTES + header_size + entry["data_offsets"][0]
            tensors[name] = _StoredTensor(path, offset, entry["dtype"], tuple(entry["shape"]))
    return Weights(tensors)
