"""The image encoder on a CPU where OpenVINO defaults to bfloat16, emulated on any CPU."""

from contextlib import closing

import numpy as np
import pytest
import tiny
from samples import build_noise_image
from tiny_encoders import open_encoder, requires_int8

from sightrank._util.openvino import ov
from sightrank.documents.inputs import Content, Handle, parse_content
from sightrank.encoders import openvino_engine
from sightrank.ranking.batch import CandidateBatch, CandidateRecord
from sightrank.ranking.extractors import ImageSimilarityExtractor
from sightrank.runtime import export, graphs
from sightrank.storage import handles
from sightrank.storage.store import Store

pytestmark = [requires_int8, pytest.mark.usefixtures("bfloat16_engine")]


def open_image_encoder(siglip_directory, store):
    return open_encoder(siglip_directory, "picture", "int8", store)


@pytest.fixture(scope="module")
def siglip_directory(tmp_path_factory):
    return tiny.save_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="module")
def bfloat16_engine(siglip_directory, tmp_path_factory):
    """The engine that every encoder of this module shares, with both graphs loaded."""
    core = ov.Core()
    core.set_property("CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIGHTRANK_CACHE", str(tmp_path_factory.mktemp("engines")))
        patch.setattr(export.ov, "Core", lambda: core)
        patch.setattr(graphs, "_get_core", lambda: core)
        # Without AVX-512, OpenVINO ignores the bfloat16 hint, so the engine's predicate is patched instead.
        if core.get_property("CPU", "INFERENCE_PRECISION_HINT") != ov.Type.bf16:
            patch.setattr(openvino_engine, "is_default_precision_float32", lambda: False)
        patch.setattr(openvino_engine, "run_exporter", tiny.export_in_process)

        encoder = open_image_encoder(siglip_directory, Store())
        encoder.encode(parse_content(build_noise_image(0), "image").images)
        encoder.encode_query("red")
        yield encoder.engine


def get_runtime_precisions(graph):
    operations = graph._requests[0].get_compiled_model().get_runtime_model().get_ops()
    return {operation.get_rt_info()["runtimePrecision"].astype(str) for operation in operations}


def store_embedding_as_release_030(siglip_directory, content, cache_directory):
    """Store a handle with the embedding of "red" as its image's, under the engine name of 0.3.0, and return that."""
    with closing(Store(cache_directory)) as store, pytest.MonkeyPatch.context() as patch:
        encoder = open_image_encoder(siglip_directory, store)
        embedding = encoder.encode_query("red").astype(np.float16)

        patch.setattr(encoder.engine, "name", f"openvino-int8-{graphs.get_weight_levels()}-1")
        legacy_encoder = open_image_encoder(siglip_directory, store)
        patch.setattr(legacy_encoder, "encode", lambda images: [embedding])
        legacy_encoder.get_embeddings(content.images)
        handles.save_handles(store, [content], lambda content: True)
    return embedding


def test_vision_graph_runs_in_float32_where_default_is_bfloat16(bfloat16_engine):
    if "bf16" not in get_runtime_precisions(bfloat16_engine._text_graph):
        pytest.skip("OpenVINO cannot run bfloat16 on this CPU.")

    assert "bf16" not in get_runtime_precisions(bfloat16_engine._vision_graph)


def test_image_with_pixels_is_encoded_again_after_precision_change(siglip_directory, tmp_path):
    content = parse_content(build_noise_image(1), "image")
    legacy_embedding = store_embedding_as_release_030(siglip_directory, content, tmp_path)
    encoder = open_image_encoder(siglip_directory, Store(tmp_path))

    (embedding,) = encoder.get_embeddings(content.images)

    assert not np.array_equal(embedding, legacy_embedding)


def test_handle_keeps_embedding_after_precision_change(siglip_directory, tmp_path):
    content = parse_content(build_noise_image(1), "image")
    store_embedding_as_release_030(siglip_directory, content, tmp_path)
    store = Store(tmp_path)
    encoder = open_image_encoder(siglip_directory, store)
    candidate = handles.resolve_handle(store, Handle(content.digest), "handle")
    records = [CandidateRecord(candidate, 0)]

    (features,) = ImageSimilarityExtractor(encoder).extract(CandidateBatch(Content("red"), records), records)

    assert features["picture_match"] == pytest.approx(encoder.compute_logit(1.0), abs=0.01)
