"""Runs the compiled OCR networks. Any number of threads may call them at once."""

import json
import logging
import math
import mmap
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from queue import LifoQueue
from typing import Any

import cv2
import numpy as np
import xxhash

from sightrank._util.digests import hash_values
from sightrank._util.memory import release_idle_buffers, trim_heap
from sightrank._util.openvino import ov
from sightrank.errors import ModelError, StorageError
from sightrank.runtime.graphs import get_compilation_target, is_int8_supported
from sightrank.runtime.model_cache import CompiledModel

logger = logging.getLogger(__name__)

_GRAPH_VERSION = 2  # part of the compiled model's key; increment it when `ocr_export` would write other files
_FILE_NAMES = ("detector.blob", "recognizer.blob", "alphabet.json")

# Each stream has its own buffers and kernels: 70 MB for the recognizer, and 250 MB for the detector, which has one.
_MAX_RECOGNIZER_STREAMS = 4
_MAX_THREADS_PER_STREAM = 4
_MAX_CACHED_DETECTOR_KERNELS = 300  # those of a few input shapes

# The recognizer's input, in pixels. It reads words nearly as well with fewer rows than it was trained on, but not
# isolated symbols. It needs the columns, since it emits at most one character for each frame.
_TRAINED_LINE_HEIGHT = 48
_REDUCED_LINE_HEIGHT = 32
_MIN_REDUCED_LINE_LENGTH = 3  # in line heights
# Below it, the line is recognized again. At the reduced height, an unsupported script such as Greek gets up to 0.94.
_MIN_REDUCED_LINE_CONFIDENCE = 0.96
_TRIMMED_MARGIN_FRACTION = 0.04  # of a reduced line's height, above and below
_MIN_WIDTH_PER_LINE_HEIGHT = 46
_MAX_STRETCH_FACTOR = 1.3
_PADDING_LEVEL = 128
# The kernels for a new width cost as much as a long line does, so the widths are rounded up to a geometric series.
_WIDTHS_PER_OCTAVE = 3
_MIN_LINE_WIDTH = 32
_MAX_LINE_WIDTH = 4096
_FRAME_WIDTH = 8
_MIN_RELATIVE_LOGIT = -30  # the exponential of a much lower one is a subnormal number, which is slow


@dataclass(frozen=True)
class Recognition:
    """A line's text, and the mean probability of its characters."""

    text: str
    confidence: float


class _ThreadSlots:
    """A semaphore on the threads that run inferences, from which a caller takes several slots at once."""

    def __init__(self, slot_count: int) -> None:
        self._semaphore = threading.Semaphore(slot_count)
        self._acquisition_lock = threading.Lock()  # two callers that each held a part of their slots would deadlock

    @contextmanager
    def reserve_slots(self, slot_count: int) -> Iterator[None]:
        with ExitStack() as held_slots:
            with self._acquisition_lock:
                for _ in range(slot_count):
                    held_slots.enter_context(self._semaphore)
            yield


class _Network:
    """A compiled graph, with one inference request for each of its streams.

    Args:
        blob: The exported graph, which must stay unchanged.
        stream_count: The number of concurrent inferences.
        threads_per_stream: The number of threads in each inference.
        thread_slots: The semaphore from which an inference takes one slot for each of its threads.
        properties: Further OpenVINO properties.
    """

    def __init__(
        self,
        blob: bytearray | mmap.mmap,
        stream_count: int,
        threads_per_stream: int,
        thread_slots: _ThreadSlots,
        properties: Mapping[str, str],
    ) -> None:
        self._blob = blob
        self._threads_per_stream = threads_per_stream
        self._thread_slots = thread_slots

        thread_properties = {
            "NUM_STREAMS": stream_count,
            "INFERENCE_NUM_THREADS": stream_count * threads_per_stream,
            "ENABLE_CPU_PINNING": False,
        }
        blob_tensor = ov.Tensor(np.frombuffer(blob, np.uint8), shared_memory=True)
        self.compiled_graph = ov.Core().import_model(blob_tensor, "CPU", {**thread_properties, **properties})
        self._idle_requests: LifoQueue[Any] = LifoQueue()
        for _ in range(stream_count):
            self._idle_requests.put(self.compiled_graph.create_infer_request())

    @contextmanager
    def run(self, pixels: np.ndarray) -> Iterator[np.ndarray]:
        """Give the output for one image. It is the request's own buffer, which is valid only inside the block."""
        request = self._idle_requests.get()
        try:
            with self._thread_slots.reserve_slots(self._threads_per_stream):
                request.infer([pixels[None]], share_inputs=True, share_outputs=True)
                yield request.get_output_tensor(0).data[0]
        finally:
            self._idle_requests.put(request)


class OcrModel:
    """The detector and the recognizer, which together use at most `thread_count` threads."""

    def __init__(self, thread_count: int) -> None:
        release_idle_buffers()
        start_time = time.perf_counter()
        self.thread_count = thread_count
        self.recognizer_stream_count = min(thread_count, _MAX_RECOGNIZER_STREAMS)
        recognizer_thread_count = min(thread_count // self.recognizer_stream_count, _MAX_THREADS_PER_STREAM)
        # The other half of the threads recognizes the lines of another image meanwhile.
        detector_thread_count = min(max(1, thread_count // 2), _MAX_THREADS_PER_STREAM)

        files = _load_compiled_files()
        thread_slots = _ThreadSlots(thread_count)
        cache_limit = {"CPU_RUNTIME_CACHE_CAPACITY": str(_MAX_CACHED_DETECTOR_KERNELS)}
        self._detector = _Network(files["detector.blob"], 1, detector_thread_count, thread_slots, cache_limit)
        self._recognizer = _Network(
            files["recognizer.blob"], self.recognizer_stream_count, recognizer_thread_count, thread_slots, {}
        )
        self._alphabet: list[str] = json.loads(files["alphabet.json"][:])
        logger.info("Loaded the OCR model in %.2f s.", time.perf_counter() - start_time)

    def compute_text_logits(self, pixels: np.ndarray) -> np.ndarray:
        """Return each pixel's logit of being in a line. `pixels` is BGR, and its sides are multiples of 32."""
        with self._detector.run(pixels) as output:
            logits = np.array(output[0])
        trim_heap()  # a new shape reallocates buffers, and glibc would retain hundreds of megabytes of the old ones
        return logits

    def recognize_line(self, crop: np.ndarray) -> Recognition:
        """Recognize the text in the BGR pixels of one horizontal line."""
        crop_height, crop_width = crop.shape[:2]
        if crop_width >= _MIN_REDUCED_LINE_LENGTH * crop_height:
            recognition = self._decode_line(_resize_line(crop, _REDUCED_LINE_HEIGHT))
            if recognition.confidence >= _MIN_REDUCED_LINE_CONFIDENCE:
                return recognition
        return self._decode_line(_resize_line(crop, _TRAINED_LINE_HEIGHT))

    def _decode_line(self, pixels: np.ndarray) -> Recognition:
        """Run the recognizer, and decode its output by greedy CTC."""
        with self._recognizer.run(pixels) as logits:
            classes = logits.argmax(axis=1)
            is_emitted = (classes != 0) & (np.diff(classes, prepend=0) != 0)
            emitted_logits = logits[is_emitted]
        if not len(emitted_logits):
            return Recognition("", 0.0)

        emitted_logits -= emitted_logits.max(axis=1, keepdims=True)
        np.maximum(emitted_logits, _MIN_RELATIVE_LOGIT, out=emitted_logits)
        probabilities = 1 / np.exp(emitted_logits, out=emitted_logits).sum(axis=1)
        text = "".join(self._alphabet[index] for index in classes[is_emitted])
        return Recognition(text, float(probabilities.mean()))


def _resize_line(crop: np.ndarray, height: int) -> np.ndarray:
    """Resize `crop` to `height` and one of a few widths, which depends only on its shape, with a frame of padding."""
    crop_height, crop_width = crop.shape[:2]
    length = crop_width / crop_height
    if height < _TRAINED_LINE_HEIGHT:
        margin = round(_TRIMMED_MARGIN_FRACTION * crop_height)
        crop = crop[margin : crop_height - margin]

    min_text_width = max(_FRAME_WIDTH, _MIN_WIDTH_PER_LINE_HEIGHT * length)
    width = _round_up_width(min_text_width + _FRAME_WIDTH)
    text_width = min(width - _FRAME_WIDTH, round(_MAX_STRETCH_FACTOR * min_text_width))
    interpolation = cv2.INTER_AREA if crop_height > 2 * height else cv2.INTER_LINEAR

    pixels = np.full((height, width, 3), _PADDING_LEVEL, np.uint8)
    pixels[:, :text_width] = cv2.resize(crop, (text_width, height), interpolation=interpolation)
    return pixels


def _round_up_width(min_width: float) -> int:
    octaves = math.log2(min(max(min_width, _MIN_LINE_WIDTH), _MAX_LINE_WIDTH))
    width: float = 2 ** (math.ceil(_WIDTHS_PER_OCTAVE * octaves) / _WIDTHS_PER_OCTAVE)
    return round(width / _FRAME_WIDTH) * _FRAME_WIDTH


def _load_compiled_files() -> Mapping[str, bytearray | mmap.mmap]:
    """Map the compiled models from the cache, or compile them in memory if the cache can't be written."""
    source_paths = (_find_bundled_model("det"), _find_bundled_model("rec"))
    use_int8 = is_int8_supported("cpu")

    def export_files() -> dict[str, bytes]:
        from sightrank.documents.ocr_export import export_models

        logger.info("Compiling the OCR model: dtype=%s, engine=openvino", "int8" if use_int8 else "float32")
        return export_models(*source_paths, use_int8=use_int8)

    def write_files(directory: Path) -> None:
        for file_name, content in export_files().items():
            (directory / file_name).write_bytes(content)

    checksums = [xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in source_paths]
    key = hash_values("ocr", _GRAPH_VERSION, checksums, use_int8, get_compilation_target())
    compiled_model = CompiledModel(key, write_files)
    try:
        compiled_model.build_if_missing()
        return {file_name: compiled_model.map_file(file_name) for file_name in _FILE_NAMES}
    except StorageError as error:
        logger.info("The compiled OCR model can't be cached: %s", error)
        # OpenVINO shares only a writable buffer.
        return {file_name: bytearray(content) for file_name, content in export_files().items()}


def _find_bundled_model(stage: str) -> Path:
    """Return the path of a model in RapidOCR's package, without the half second that importing the package takes."""
    package = find_spec("rapidocr")
    if package and package.origin:
        for model_path in Path(package.origin).parent.glob(f"models/*_{stage}_*.onnx"):
            return model_path
    raise ModelError(f"The rapidocr package, or its {stage!r} model, is missing. Reinstall it.")
