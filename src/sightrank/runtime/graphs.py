"""Builds OpenVINO graphs in a child process, and runs them without importing torch."""

import logging
import mmap
import os
import platform
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import psutil

from sightrank._util.memory import buffer_registry, release_idle_buffers, release_pages
from sightrank._util.progress import report_progress
from sightrank._util.threads import get_thread_count
from sightrank.errors import ModelError
from sightrank.runtime.model_cache import CompiledModel

logger = logging.getLogger(__name__)

GRAPH_WRITTEN_MARKER = "graph written"  # an exporter prints this line after each graph, to report progress
_WEIGHT_LEVELS_WITH_VNNI = 127
_WEIGHT_LEVELS_WITHOUT_VNNI = 63


def is_int8_supported(device: str) -> bool:
    """Return whether `device` can run int8 graphs, which need an x86-64 CPU."""
    return device == "cpu" and platform.machine().lower() in ("x86_64", "amd64")


@cache
def _get_core() -> Any:
    from sightrank._util.openvino import ov

    return ov.Core()


@cache
def get_compilation_target() -> tuple[str, list[Any]]:
    """Return OpenVINO's version, and the CPU's name and capabilities. They are part of a compiled model's key."""
    from sightrank._util.openvino import ov

    cpu_name = _get_core().get_property("CPU", "FULL_DEVICE_NAME")
    capabilities = _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ov.get_version(), [cpu_name, capabilities]


def get_weight_levels() -> int:
    """Return the largest magnitude of a quantized weight on this CPU.

    Without VNNI, x86 adds pairs of products in 16 bits, which full-range weights overflow. BF16 implies VNNI.
    """
    _, (_, capabilities) = get_compilation_target()
    return _WEIGHT_LEVELS_WITH_VNNI if "BF16" in capabilities else _WEIGHT_LEVELS_WITHOUT_VNNI


def is_default_precision_float32() -> bool:
    """Return False on a CPU with bfloat16, where OpenVINO runs floating-point operations in that type by default."""
    precision = _get_core().get_property("CPU", "INFERENCE_PRECISION_HINT")
    return bool(precision.get_type_name() == "f32")


def build_thread_properties(max_streams: int) -> dict[str, str]:
    """Return the OpenVINO properties that divide the process's threads among up to `max_streams` inferences."""
    thread_count = get_thread_count()
    properties = {"NUM_STREAMS": str(min(max_streams, thread_count, _count_physical_cores()))}
    if thread_count < (os.process_cpu_count() or 1):
        # Pinned threads of several processes with such a limit would all share the first cores.
        properties |= {"INFERENCE_NUM_THREADS": str(thread_count), "ENABLE_CPU_PINNING": "NO"}
    return properties


@cache
def _count_physical_cores() -> int:
    return psutil.cpu_count(logical=False) or 1


def run_exporter(module_name: str, arguments: Sequence[object], model_name: str, graph_count: int) -> None:
    """Run an exporter in a child process, so that this one never imports torch or allocates conversion's gigabytes.

    Args:
        module_name: The exporter's module, which is run with `python -m`.
        arguments: Its command-line arguments.
        model_name: The model's name in progress reports, logs and errors.
        graph_count: The number of graphs that it writes.

    Raises:
        ModelError: The child process failed. The message includes its last line of output.
    """
    command = [sys.executable, "-P", "-m", module_name, *map(str, arguments), str(get_weight_levels())]
    task = f"Compiling {model_name} for this CPU (once)"
    logger.info("Compiling %s: device=cpu, dtype=int8, engine=openvino", model_name)
    start_time = time.perf_counter()

    written_count = 0
    last_message = "the exporter printed no error"
    environment = os.environ | {"OMP_NUM_THREADS": str(get_thread_count())}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        assert process.stdout
        report_progress(task, written_count, graph_count)
        for line in process.stdout:
            message = line.strip()
            if message:
                last_message = message
            if message == GRAPH_WRITTEN_MARKER:
                written_count += 1
            report_progress(task, written_count, graph_count)

    if process.returncode:
        raise ModelError(f'Compiling {model_name} failed ({last_message}). dtype="float32" needs no compilation.')
    logger.info("Compiled %s in %.1f s", model_name, time.perf_counter() - start_time)


class Graph:
    """A compiled graph. It is loaded at its first run, because cached candidates never need a vision encoder.

    Args:
        compiled_model: The directory that contains the graph.
        name: The graph's file name, without ".blob".
        properties: The OpenVINO properties that it was compiled with.
        max_streams: The number of inferences that run concurrently, if there are as many threads.
    """

    def __init__(
        self, compiled_model: CompiledModel, name: str, properties: Mapping[str, str], max_streams: int = 1
    ) -> None:
        self._max_streams = max_streams
        self._thread_properties: dict[str, str] = {}  # those that the graph is loaded with
        self._compiled_model = compiled_model
        self._name = name
        self._properties = dict(properties)
        self._lock = threading.Lock()  # an inference request is not thread-safe
        self._requests: list[Any] = []
        self._blob: mmap.mmap
        self._owner_pid: int

    def run(self, batches: Iterable[Sequence[np.ndarray]]) -> list[tuple[np.ndarray, ...]]:
        """Return the outputs for each batch of inputs, in order. Up to `max_streams` batches run concurrently."""
        from sightrank._util.openvino import claim_threads

        claim_threads()
        with self._lock:
            thread_properties = build_thread_properties(self._max_streams)
            if not self._requests or thread_properties != self._thread_properties:
                self._load_model(thread_properties)
            outputs = self._run_requests(batches)
            # The kernels have their own copy of most weights, but reading a few bytes maps 2 MB of the file again.
            release_pages(self._blob)
            return outputs

    def release_buffers(self) -> None:
        """Free the intermediate buffers, unless the graph is running or was loaded before a fork."""
        if not self._requests or self._owner_pid != os.getpid():
            return
        if self._lock.acquire(blocking=False):
            try:
                for request in self._requests[:1]:  # there is none if a reload has failed meanwhile
                    request.get_compiled_model().release_memory()
            finally:
                self._lock.release()

    def _load_model(self, thread_properties: dict[str, str]) -> None:
        from sightrank._util.openvino import ov

        start_time = time.perf_counter()
        self._requests = []
        release_idle_buffers()
        self._compiled_model.build_if_missing()
        self._blob = self._compiled_model.map_file(f"{self._name}.blob")
        blob_tensor = ov.Tensor(np.frombuffer(self._blob, np.uint8), shared_memory=True)
        model = _get_core().import_model(blob_tensor, "CPU", self._properties | thread_properties)

        # With a second request for each stream, none idles while the oldest request is awaited.
        request_count = 1 if self._max_streams == 1 else 2 * int(thread_properties["NUM_STREAMS"])
        self._thread_properties = thread_properties
        self._owner_pid = os.getpid()
        self._requests = [model.create_infer_request() for _ in range(request_count)]
        buffer_registry.add(self)
        logger.debug("Loaded graph %s in %.2f s", self._name, time.perf_counter() - start_time)

    def _run_requests(self, batches: Iterable[Sequence[np.ndarray]]) -> list[tuple[np.ndarray, ...]]:
        idle_requests = list(self._requests)
        # Each request is queued with its inputs, which it reads without copying and which must outlive it.
        running_requests: deque[tuple[Any, Sequence[np.ndarray]]] = deque()
        outputs = []

        def collect_oldest_request() -> None:
            request, _inputs = running_requests.popleft()
            request.wait()
            outputs.append(tuple(tensor.data.copy() for tensor in request.output_tensors))
            idle_requests.append(request)

        try:
            for inputs in batches:
                if not idle_requests:
                    collect_oldest_request()
                request = idle_requests.pop()
                request.start_async(inputs, share_inputs=True)
                running_requests.append((request, inputs))
        finally:
            while running_requests:
                collect_oldest_request()
        return outputs
