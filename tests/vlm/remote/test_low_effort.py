"""Low effort with a model server, which it doesn't need."""

import logging

from drawings import TEXTS

from sightrank import Reranker

QUERY = "When do owls hunt?"


def test_low_effort_sends_no_prompt_and_ranks_as_without_server(vllm_server, default_reranker):
    with Reranker(server=vllm_server.url) as reranker:
        result = reranker.rank(QUERY, TEXTS, effort="low")

    assert not any(vllm_server.bodies)
    assert result.scores == default_reranker.rank(QUERY, TEXTS, effort="low").scores


def test_low_effort_reranker_warns_of_stopped_server_and_ranks(start_server, caplog):
    with start_server("vllm") as server:
        reranker = Reranker(server=server.url, effort="low")

    with reranker, caplog.at_level(logging.WARNING, "sightrank"):
        result = reranker.rank(QUERY, TEXTS)

    assert None not in result.relevance
    assert "ranks on this machine instead" in caplog.text
