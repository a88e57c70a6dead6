"""on_error="keep_first_stage" hides neither a cancellation nor a bug."""

import pytest
from samples import build_noise_image

from sightrank import on_progress

pytestmark = pytest.mark.parametrize("error_class", [RuntimeError, TimeoutError, KeyError])


def build_failing_function(error_class):
    def raise_error(*_):
        raise error_class("stop")

    return raise_error


def test_progress_callback_error_propagates_unwrapped(make_reranker, error_class):
    reranker = make_reranker()

    with on_progress(build_failing_function(error_class)), pytest.raises(error_class) as exception_info:
        reranker.rank("red", [build_noise_image(0)], on_error="keep_first_stage")

    assert exception_info.type is error_class


def test_feature_extraction_error_propagates(make_reranker, monkeypatch, error_class):
    reranker = make_reranker()
    monkeypatch.setattr("sightrank.scoring.lexical.compute_lexical_features", build_failing_function(error_class))

    with pytest.raises(error_class):
        reranker.rank("red", ["a"], on_error="keep_first_stage")
