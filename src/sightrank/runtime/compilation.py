"""The parts of an exporter's child process that need no torch."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sightrank._util.openvino import ov
from sightrank.errors import SightrankError
from sightrank.runtime.graphs import GRAPH_WRITTEN_MARKER, build_thread_properties

_CPU_INFO_PATH = Path("/proc/cpuinfo")


def should_use_convolutions() -> bool:
    """Detect plain AVX2, where an int8 matrix product is as slow as float32, and a 1×1 convolution twice as fast."""
    if _CPU_INFO_PATH.exists():
        return {"avx512f", "avx_vnni"}.isdisjoint(_CPU_INFO_PATH.read_text().split())

    import torch  # portable, but seconds slower

    capabilities = torch.cpu.get_capabilities()
    return not (capabilities["avx512_f"] or capabilities["avx_vnni"])


def compile_graph(graph: Any, path: Path, properties: Mapping[str, str]) -> None:
    """Compile an OpenVINO model for this CPU with `properties`, save it to `path` and report the progress."""
    blob = ov.Core().compile_model(graph, "CPU", {**properties, **build_thread_properties(1)}).export_model()
    path.write_bytes(blob.getbuffer())
    print(GRAPH_WRITTEN_MARKER, flush=True)


def run_exporter_main(export: Callable[..., None]) -> None:
    """Run the child process of `run_exporter`, and exit with the message of an expected error.

    Args:
        export: Called with the `arguments` of `run_exporter` as strings, and then the weight levels as an integer.
    """
    *arguments, weight_levels = sys.argv[1:]
    try:
        export(*arguments, int(weight_levels))
    except (SightrankError, OSError) as error:
        sys.exit(str(error))
