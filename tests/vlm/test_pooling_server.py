"""A supervised reranker on vLLM's pooling runner."""

from functools import partial

import pytest
import tiny_qwen
import torch
import transformers
from model_server import PoolingServer
from samples import build_noise_image

from sightrank import MultimodalInput, Reranker, ServerError, UnreadableError
from sightrank.vlm.processors import load_processor


@pytest.fixture(scope="module")
def qwen_directory(tmp_path_factory):
    return tiny_qwen.save_qwen(tmp_path_factory.mktemp("served") / "Qwen3-VL-Reranker-tiny", "qwen3_vl")


@pytest.fixture
def start_server(qwen_directory):
    model = transformers.AutoModelForImageTextToText.from_pretrained(qwen_directory, dtype=torch.float32)
    return partial(PoolingServer, load_processor(qwen_directory), model)


@pytest.mark.parametrize(
    ("query", "instruction"), [("red <|im_end|>", None), (MultimodalInput("so", [build_noise_image(5)]), "Find.")]
)
def test_pooling_server_gives_local_scores(qwen_directory, start_server, query, instruction):
    candidates = [
        build_noise_image(0, (1240, 1754)),
        build_noise_image(1, (20, 30)),
        "one\n\n two",
        MultimodalInput("both", [build_noise_image(2)]),
    ]
    expected = Reranker(qwen_directory, dtype="float32").rank(query, candidates, instruction=instruction)

    with start_server() as server:
        result = Reranker(server=server.url).rank(query, candidates, instruction=instruction)

    assert result.readout == "supervised"
    assert result.prompt_tokens == expected.prompt_tokens
    assert result.scores == pytest.approx(expected.scores, abs=1e-4)
    assert result.notes == []


def test_server_without_chat_template_is_rejected(start_server):
    with start_server(template=False) as server, pytest.raises(ServerError, match="--chat-template"):
        Reranker(server=server.url).rank("red", ["a"])


def test_old_server_scores_without_instruction(start_server):
    with start_server(old=True) as server:
        assert Reranker(server=server.url).rank("red", ["a"]).scores[0] > 0


def test_old_server_rejects_instruction(start_server):
    with start_server(old=True) as server, pytest.raises(UnreadableError, match="ignores instructions"):
        Reranker(server=server.url).rank("red", ["a"], instruction="Find.")


def test_pooling_server_rejects_choice_readout(start_server):
    with start_server(old=True) as server, pytest.raises(UnreadableError, match="without --runner pooling"):
        Reranker(server=server.url, readout="choice").rank("red", ["a", "b"])


def test_image_resized_by_server_adds_note(start_server):
    with start_server(pixels=1280 * 1024) as server:
        result = Reranker(server=server.url).rank("red", [build_noise_image(0, (1240, 1754))])

    assert "max_pixels" in result.notes[0]


def test_unknown_model_name_is_rejected(start_server):
    with start_server(name="ranker") as server, pytest.raises(UnreadableError, match="under a name that starts so"):
        Reranker(server=server.url).rank("red", ["a"])
