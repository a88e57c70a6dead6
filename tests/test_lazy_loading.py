"""Which models a reranker downloads and loads, and when."""

import logging
from unittest.mock import Mock

import pytest
from drawings import DRAWINGS, TEXTS
from tiny_encoders import requires_int8

import sightrank
from sightrank import DEFAULT_MODEL, InputError, ModelError, Reranker, model_selection
from sightrank.runtime.checkpoint import find_checkpoint
from sightrank.scoring.effort import Effort
from sightrank.vlm.base import Prompt
from sightrank.vlm.lazy import LazyBackend, load_backend, preload_backend


@pytest.fixture
def uncached_default_vlm(monkeypatch):
    """Make the default VLM absent from the hub's cache. A download fails the test."""
    monkeypatch.setattr(model_selection, "find_cached_checkpoint", lambda _: None)
    monkeypatch.setattr(model_selection, "find_vlm", lambda _: pytest.fail("The VLM was downloaded."))


@pytest.fixture
def changed_default_vlm(uncached_default_vlm, tiny_model_directory, monkeypatch):
    """Make the default VLM's download bring other weights than the bundled adapter was tuned on."""
    monkeypatch.setattr(model_selection, "find_vlm", lambda _: find_checkpoint(tiny_model_directory))


def test_text_is_ranked_and_searched_without_vlm_or_image_encoder(uncached_default_vlm, tmp_path, monkeypatch):
    (tmp_path / "owls.txt").write_text("Owls hunt at night.")
    with Reranker() as reranker:
        monkeypatch.setattr(reranker.components.encoders.image, "load", lambda: pytest.fail("It was loaded."))

        ranking = reranker.rank("When do owls hunt?", TEXTS)
        search_result = reranker.search("When do owls hunt?", tmp_path)

    assert None not in ranking.relevance
    assert len(search_result) == 1


def test_default_vlm_is_described_without_download(uncached_default_vlm):
    with Reranker() as reranker:
        components = reranker.components

        assert components.model_name == DEFAULT_MODEL
        assert components.readout_name == components.get_ranker(Effort.LOW).readout_name == "pointwise"
        assert components.ranker.capabilities.scores_spans
        assert components.ranker.preprocessor.max_text_bytes > 0
        assert "adapter" in components.ranker.identity


def test_lazy_backend_declares_what_the_loaded_one_does(default_reranker):
    lazy_backend = default_reranker.components.ranker.backend

    backend = load_backend(lazy_backend)

    assert backend is not lazy_backend
    assert (backend.info, backend.info.name) == (lazy_backend.info, lazy_backend.name)
    assert (backend.context_length, backend.capabilities) == (lazy_backend.context_length, lazy_backend.capabilities)


def test_model_info_loads_nothing(monkeypatch):
    monkeypatch.setattr(model_selection, "open_local_backend", lambda *_: pytest.fail("The VLM was loaded."))

    assert Reranker().model_info.name == DEFAULT_MODEL


def test_changed_default_weights_fail_one_request_and_disable_adapter(changed_default_vlm):
    reranker = Reranker(encoders="none", dtype="float32", detail=128)

    with pytest.raises(ModelError, match=r"has other weights.*Repeat the request"):
        reranker.rank("a red circle", DRAWINGS[:2])
    result = reranker.rank("a red circle", DRAWINGS[:2])

    assert result.relevance == [None, None]
    assert "adapter" not in reranker.components.ranker.identity


def test_fetch_warns_of_changed_default_weights_and_fails_no_request(changed_default_vlm, caplog):
    reranker = Reranker(encoders="none", dtype="float32", detail=128)

    with caplog.at_level(logging.WARNING, "sightrank"):
        reranker.fetch()

    assert "the bundled adapter and the VLM's calibration don't apply" in caplog.text
    assert None not in reranker.rank("a red circle", DRAWINGS[:2]).scores


@pytest.mark.parametrize("options", [{"model": "missing/model"}, {}])
def test_low_effort_never_resolves_the_vlm(uncached_default_vlm, options):
    with Reranker(effort="low", encoders="picture=none", **options) as reranker:
        reranker.fetch()

        assert None not in reranker.rank("When do owls hunt?", TEXTS).relevance


def test_named_vlm_fails_in_the_constructor(tmp_path):
    with pytest.raises(ModelError, match="not a transformers model"):
        Reranker(tmp_path)


def test_paper_readout_rejects_low_effort(make_reranker):
    with pytest.raises(InputError, match='effort="low" never runs the VLM'):
        Reranker(readout="choice", effort="low")
    with pytest.raises(InputError, match='effort="low" never runs the VLM'):
        make_reranker(readout="yes-no").rank("owls", TEXTS, effort="low")


def test_each_effort_has_one_ranker(reranker):
    rankers = [reranker.components.get_ranker(effort) for effort in Effort]

    assert [ranker.effort for ranker in rankers] == list(Effort)
    assert all(reranker.components.get_ranker(ranker.effort) is ranker for ranker in rankers)


def test_preload_never_downloads(uncached_default_vlm):
    with Reranker(threads=2) as reranker:
        backend = reranker.components.ranker.backend

        preload_backend(backend)

        assert backend._preload_thread is None


def test_preload_runs_one_prompt_on_the_backend_that_requests_use():
    open_backend = Mock()
    backend = LazyBackend("model", 100, Mock(), Mock(), open_backend, can_preload=lambda: True)

    preload_backend(backend)
    preload_backend(backend)
    backend._preload_thread.join()

    assert load_backend(backend).compute_logprobs.call_count == 1
    assert open_backend.call_count == 1


@requires_int8
def test_text_prompt_loads_neither_adapter_nor_vision_encoder(disable_inference_cache):
    backend = load_backend(Reranker().components.ranker.backend)

    backend.compute_logprobs([Prompt((), ("Yes or no.",))])

    assert {name for name, graph in backend.engine._graphs.items() if graph._requests} == {"decoder", "head"}


def test_every_public_name_is_importable():
    assert all(hasattr(sightrank, name) for name in sightrank.__all__)
    assert set(sightrank.__all__) <= set(dir(sightrank))
    assert not hasattr(sightrank, "Rerank")
