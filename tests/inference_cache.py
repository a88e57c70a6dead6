"""Caches the outputs of the real models for one test run, since many tests give them the same inputs."""

import pickle

import xxhash

from sightrank._util.disk import write_atomically
from sightrank.documents import ocr, tesseract
from sightrank.runtime.graphs import Graph

MIN_CACHED_GRAPH_BYTES = 20 * 10**6  # the graphs of tiny models are smaller, and always run

run_graph_uncached = Graph.run
recognize_lines_uncached = ocr.recognize_lines


class InferenceCache:
    """A cache of model outputs. It is in a directory, so that pytest-xdist's workers share it."""

    def __init__(self, directory):
        self._directory = directory
        self._graphs_by_key = {}  # all rerankers share one loaded copy of each graph
        directory.mkdir(exist_ok=True)

    def install(self, monkeypatch):
        """Route `Graph.run` and OCR through the cache."""

        def run_graph_with_cache(graph: Graph, batches):
            blob_path = graph._compiled_model.directory / f"{graph._name}.blob"
            if not blob_path.exists() or blob_path.stat().st_size < MIN_CACHED_GRAPH_BYTES:
                return run_graph_uncached(graph, batches)

            graph_key = blob_path.parts[-2:]

            def run_shared_graph(uncached_batches):
                return run_graph_uncached(self._graphs_by_key.setdefault(graph_key, graph), uncached_batches)

            return self._get_or_compute(graph_key, list(batches), run_shared_graph)

        def recognize_lines_with_cache(image, excluded_boxes=()):
            ocr_key = (image.mode, image.size, list(excluded_boxes), tesseract.list_languages())
            (result,) = self._get_or_compute(
                ocr_key, [image.tobytes()], lambda _: [recognize_lines_uncached(image, excluded_boxes)]
            )
            return result

        monkeypatch.setattr(Graph, "run", run_graph_with_cache)
        monkeypatch.setattr(ocr, "recognize_lines", recognize_lines_with_cache)

    def _get_or_compute(self, model_key, inputs, compute_outputs):
        """Return an output for each of `inputs`. `compute_outputs` receives all uncached inputs in one call."""
        paths = [self._build_path(model_key, model_input) for model_input in inputs]
        uncached_inputs = {}
        for path, model_input in zip(paths, inputs, strict=True):
            if not path.exists():
                uncached_inputs[path] = model_input

        if uncached_inputs:
            outputs = compute_outputs(list(uncached_inputs.values()))
            for path, output in zip(uncached_inputs, outputs, strict=True):
                write_atomically(path, pickle.dumps(output))
        return [pickle.loads(path.read_bytes()) for path in paths]

    def _build_path(self, model_key, model_input):
        return self._directory / xxhash.xxh3_128_hexdigest(pickle.dumps((model_key, model_input)))
