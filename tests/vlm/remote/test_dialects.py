"""The requests that each type of server receives, and the scores that result."""

import logging

import pytest
from samples import build_noise_image

from sightrank import ContextError, Reranker, UnreadableError
from sightrank.documents.inputs import parse_content
from sightrank.vlm.base import Prompt, UserText

CANDIDATES = [build_noise_image(0), "some text", build_noise_image(1), build_noise_image(2)]
TEXTS = ["a", "b"]


def get_dialect(server):
    return Reranker(server=server.url, readout="yes-no").components.ranker.backend._dialect


def build_text_prompt(length):
    return Prompt((), (UserText("x" * length),), ("A",))


@pytest.fixture(scope="module")
def local_result(local_reranker):
    return local_reranker.rank("red", CANDIDATES)


@pytest.mark.parametrize(
    ("owner", "is_old_version"),
    [("vllm", False), ("vllm", True), ("sglang", False), ("llamacpp", False)],
    ids=["vllm", "old-vllm", "sglang", "llamacpp"],
)
def test_remote_choice_equals_local_choice(start_server, local_result, owner, is_old_version):
    with start_server(owner, old=is_old_version) as server:
        result = Reranker("served", server=f"{server.url}/v1/", readout="choice").rank("red", CANDIDATES)

    expected_label_mass = None if is_old_version else pytest.approx(local_result.label_mass, rel=1e-3)
    assert result.probabilities == pytest.approx(local_result.probabilities, abs=1e-5)
    assert result.forward_passes == 1
    assert result.prompt_tokens == local_result.prompt_tokens
    assert result.label_mass == expected_label_mass


def test_detected_dialect_is_logged(vllm_server, connect_reranker, caplog):
    with caplog.at_level(logging.INFO, "sightrank.vlm.remote"):
        connect_reranker(vllm_server)

    assert "Using the vllm dialect" in caplog.text


@pytest.mark.parametrize("query", ["red", "Yes or no.", "Question"])
def test_vllm_pointwise_equals_local_pointwise(vllm_server, reranker, query):
    texts = ["Question: red", "Does the text match it? red", "blue"]

    result = Reranker(server=vllm_server.url, readout="pointwise").rank(query, texts)

    assert result.scores == pytest.approx(reranker.rank(query, texts).scores, abs=1e-4)


def test_vllm_pointwise_distinguishes_images(vllm_server):
    result = Reranker(server=vllm_server.url, readout="pointwise").rank("red", CANDIDATES)

    assert len(set(result.scores)) == 4


@pytest.fixture
def jev_result(vllm_server):
    reranker = Reranker(server=f"{vllm_server.url}/v1/decide")
    return reranker.rank("red", [build_noise_image(0), "text", "more"], instruction="Find.")


def test_jev_probabilities_are_choice_probabilities(jev_result):
    assert jev_result.readout == "choice"
    assert jev_result.probabilities == pytest.approx([1 / 6, 2 / 6, 3 / 6])


@pytest.mark.usefixtures("jev_result")
def test_jev_receives_paper_prompt(vllm_server):
    body = vllm_server.bodies[0]

    assert body["state"][::2] == [
        "Instruction: Find.\nQuery:red\nCandidates:\nCandidate A:",
        "\nCandidate B:text\nCandidate C:more",
    ]
    assert body["question"] == "Which candidate best matches the query, following the instruction?"
    assert body["options"] == ["Candidate A", "Candidate B", "Candidate C"]


def test_jev_yes_no_score_is_probability_of_true(vllm_server):
    result = Reranker(server=f"{vllm_server.url}/v1/decide", readout="yes-no").rank("red", ["a"])

    assert result.scores == [pytest.approx(0.75)]


def test_choice_rejects_missing_labels(vllm_server, connect_reranker):
    def keep_five_labels(response):
        del response["choices"][0]["logprobs"]["content"][0]["top_logprobs"][5:]
        return response

    reranker = connect_reranker(vllm_server)
    vllm_server.faults = [keep_five_labels] * 2

    with pytest.raises(UnreadableError, match="only 5 of the 16 labels"):
        reranker.rank("red", [f"text {index}" for index in range(16)])


def test_pointwise_rejects_server_without_prompt_logprobs(openai_server):
    with pytest.raises(UnreadableError, match="prompt's log-probabilities"):
        Reranker(server=openai_server.url, readout="pointwise").rank("red", TEXTS)


def test_auto_rejects_server_that_omits_labels(openai_server):
    with pytest.raises(UnreadableError, match=r"No readout passed.*choice: The server returned only"):
        Reranker(server=openai_server.url).rank("red", TEXTS)


@pytest.fixture
def truncating_server(openai_server):
    """A server that silently truncates prompts to 1,100 tokens."""

    def cap_token_count(response):
        return response | {"usage": {"prompt_tokens": min(response["usage"]["prompt_tokens"], 1100)}}

    openai_server.faults = [cap_token_count] * 10
    return openai_server


def test_truncation_probe_covers_slightly_longer_prompt(truncating_server):
    dialect = get_dialect(truncating_server)
    first_output = dialect.fetch_logprobs(build_text_prompt(1000))
    truncating_server.bodies.clear()

    second_output = dialect.fetch_logprobs(build_text_prompt(1020))

    assert first_output.token_count > 1000
    assert second_output.token_count > 1020
    assert len(truncating_server.bodies) == 1


def test_silent_truncation_raises_context_error(truncating_server):
    dialect = get_dialect(truncating_server)
    dialect.fetch_logprobs(build_text_prompt(1000))

    with pytest.raises(ContextError, match="truncates the prompt"):
        dialect.fetch_logprobs(build_text_prompt(1500))


def test_dropped_leading_parts_raise_context_error(openai_server, monkeypatch):
    build_completion = openai_server.build_completion

    def drop_leading_parts(body):
        del body["messages"][0]["content"][:-4]
        return build_completion(body)

    monkeypatch.setattr(openai_server, "build_completion", drop_leading_parts)
    dialect = get_dialect(openai_server)
    parts = ["the query"]
    for seed in range(3):
        parts += [parse_content(build_noise_image(seed), "").images[0], "and " * 30]

    with pytest.raises(ContextError, match="truncates the prompt"):
        dialect.fetch_logprobs(Prompt((), tuple(parts), ("A",)))


def test_reasoning_is_disabled_if_server_accepts_field(openai_server):
    openai_server.accepted_fields.add("reasoning_effort")

    get_dialect(openai_server).fetch_logprobs(build_text_prompt(1))

    assert openai_server.bodies[-1]["reasoning_effort"] == "none"


def test_reasoning_effort_is_omitted_if_server_rejects_field(openai_server):
    get_dialect(openai_server).fetch_logprobs(build_text_prompt(1))

    assert "reasoning_effort" not in openai_server.bodies[-1]
