"""Third-party clients and a fuzzer, against the server."""

import subprocess
import sys
from pathlib import Path

import pytest
from samples import write_pdf
from serving import run_server

TEXTS = ["a red bicycle", "the sea", "the moon"]


@pytest.mark.parametrize("provider", ["cohere", "hosted_vllm", "jina_ai"])
def test_litellm_gets_library_order(reranker, provider, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # otherwise the import downloads a price list
    import litellm

    with run_server(reranker, api_key="k") as client:
        reply = litellm.rerank(f"{provider}/any", "red", TEXTS, api_base=str(client.base_url), api_key="k")

    assert [hit["index"] for hit in reply.results] == reranker.rank("red", TEXTS).ranked_indices


def test_schemathesis_finds_no_server_error(reranker, tmp_path):
    reranker.fetch()  # otherwise the image encoder would compile within a request, and exceed the fuzzer's timeout
    executable = Path(sys.executable).with_name("schemathesis")
    options = ["--checks", "not_a_server_error", "--seed", "0", "-n", "30"]

    with run_server(reranker, paths=[write_pdf(tmp_path / "a.pdf", TEXTS)]) as client:
        subprocess.run([executable, "run", f"{client.base_url}/openapi.json", *options], cwd=tmp_path, check=True)
