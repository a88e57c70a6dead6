"""Matching the user's model name with the server's models."""

import pytest

from sightrank import DEFAULT_MODEL, Reranker, ServerError


@pytest.mark.parametrize("model_name", ["another", DEFAULT_MODEL], ids=["unknown-model", "default-model"])
def test_unserved_model_name_is_rejected(vllm_server, model_name):
    with pytest.raises(ServerError, match="serves served"):
        Reranker(model_name, server=vllm_server.url, readout="choice").rank("red", ["a", "b"])
