"""The readout for checkpoints that were trained as rerankers. Each gets the exact prompt that it was trained on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from sightrank.diagnostics import Diagnostic, DiagnosticCode
from sightrank.documents.inputs import Content
from sightrank.documents.lazy_image import TokenAlignedImage
from sightrank.errors import InputError, UnreadableError
from sightrank.readouts.base import Readout, ReadoutConfig, ReadoutOutput, ReadoutRequest, build_yes_no_features
from sightrank.readouts.paper import DEFAULT_INSTRUCTION
from sightrank.text.normalization import TextForm
from sightrank.vlm.base import Backend, LogprobOutput, MessageStart, Pair, Prompt, PromptPart, UserText

type PromptBuilder = Callable[[ReadoutRequest, Content, int | None], Prompt]  # (request, candidate, max_side)

_QWEN_TOKEN_SIDE_PIXELS = 32
_QWEN_IMAGE_TOKEN_RANGE = (4, 1800)
_QWEN_MAX_PROMPT_TOKENS = 10_240


@dataclass
class SupervisedReadout(Readout):
    """Scores each candidate by the log-odds of a trained reranker's two answers.

    Attributes:
        build_prompt: Builds the checkpoint's prompt.
        max_side: The user's `detail`, or None for the checkpoint's default.
    """

    build_prompt: PromptBuilder
    max_side: int | None = None

    name = "supervised"
    text_form = TextForm.ORIGINAL
    version = 1

    @classmethod
    def from_config(cls, config: ReadoutConfig) -> Self:
        prompt_builder = find_prompt_builder(config.model_name)
        if prompt_builder is None:
            prefixes = ", ".join(_PROMPT_BUILDER_BY_NAME_PREFIX)
            raise UnreadableError(
                f"The supervised readout supports models whose names start with one of {prefixes}, "
                f"not {config.model_name}."
            )
        return cls(prompt_builder, config.max_side)

    def compute_features(self, backend: Backend, request: ReadoutRequest) -> ReadoutOutput:
        prompts = [self.build_prompt(request, candidate, self.max_side) for candidate in request.candidates]
        outputs = backend.compute_logprobs(prompts)
        diagnostics = _describe_truncated_prompts(prompts, outputs) + _describe_downscaled_images(prompts, outputs)
        return ReadoutOutput(build_yes_no_features(outputs), outputs, diagnostics)

    def build_reusable_prompt(self, candidate: Content) -> Prompt:
        placeholder_request = ReadoutRequest(Content("?"), ())
        prompt = self.build_prompt(placeholder_request, candidate, self.max_side)
        if prompt.is_query_first:  # only the image embeddings can be cached
            return Prompt((), tuple(prompt.images))
        return prompt


def find_prompt_builder(model_name: str) -> PromptBuilder | None:
    """Return the prompt builder for `model_name`, or None if it is not a known reranker."""
    base_name = model_name.lower().split("/")[-1]
    for name_prefix, prompt_builder in _PROMPT_BUILDER_BY_NAME_PREFIX.items():
        if base_name.startswith(name_prefix.lower()):
            return prompt_builder
    return None


def _build_qwen3_vl_prompt(request: ReadoutRequest, candidate: Content, max_side: int | None) -> Prompt:
    pair = Pair(
        _build_qwen3_vl_parts(request.query, max_side),
        _build_qwen3_vl_parts(candidate, max_side),
        request.instruction,
    )
    prefix = (
        MessageStart("system"),
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".',
        MessageStart("user"),
        "<Instruct>: ",
        UserText(request.instruction or DEFAULT_INSTRUCTION),
        "<Query>:",
        *pair.query,
        "\n<Document",  # the ">:" that follows may share a token with a candidate's text
    )
    suffix = (">:", *pair.document)
    return Prompt(prefix, suffix, ("yes", "no"), is_query_first=True, pair=pair, max_tokens=_QWEN_MAX_PROMPT_TOKENS)


def _build_qwen3_vl_parts(content: Content, max_side: int | None) -> tuple[PromptPart, ...]:
    """Resize images as the checkpoint's own code does. Its processor's settings would give a page 28% fewer tokens."""
    images = [
        TokenAlignedImage(image, _QWEN_TOKEN_SIDE_PIXELS, _QWEN_IMAGE_TOKEN_RANGE, max_side) for image in content.images
    ]
    return (*images, UserText(content.text))


def _build_monoqwen_prompt(request: ReadoutRequest, candidate: Content, _max_side: int | None) -> Prompt:
    if request.query.images or request.instruction or candidate.text:
        raise InputError("MonoQwen2-VL takes a text query and image candidates only, and no instruction.")

    task = "Assert the relevance of the previous image document to the following query, answer True or False. "
    return Prompt(candidate.images, (task + "The query is: ", UserText(request.query.text)), ("True", "False"))


def _build_lighton_prompt(request: ReadoutRequest, candidate: Content, _max_side: int | None) -> Prompt:
    if request.query.images or request.instruction or (candidate.text and candidate.images):
        raise InputError(
            "LightOn-rerank-PW takes a text query, candidates that are images or text, and no instruction."
        )

    system = (
        MessageStart("system"),
        "Judge whether the document is relevant to the query. Answer Yes or No.",
        MessageStart("user"),
    )
    subject = "document image" if candidate.images else "document"
    task = (f"Given a query, determine if the {subject} is relevant. The query is: ", UserText(request.query.text))
    labels = ("Yes", "No")
    if candidate.images:
        return Prompt((*system, *candidate.images), task, labels)
    return Prompt((*system, *task, "\n\nDocument"), (": ", UserText(candidate.text)), labels, is_query_first=True)


_PROMPT_BUILDER_BY_NAME_PREFIX: dict[str, PromptBuilder] = {
    "Qwen3-VL-Reranker": _build_qwen3_vl_prompt,
    "MonoQwen2-VL": _build_monoqwen_prompt,
    "LightOn-rerank-PW": _build_lighton_prompt,
}


def _describe_truncated_prompts(prompts: list[Prompt], outputs: list[LogprobOutput]) -> list[Diagnostic]:
    max_tokens = prompts[0].max_tokens
    if not max_tokens:
        return []

    truncated_count = sum(output.token_count > max_tokens for output in outputs)
    if not truncated_count:
        return []
    message = f"{truncated_count} prompts exceed the model's limit of {max_tokens:,} tokens."
    return [Diagnostic(DiagnosticCode.TRUNCATED_TEXT, message)]


def _describe_downscaled_images(prompts: list[Prompt], outputs: list[LogprobOutput]) -> list[Diagnostic]:
    """Detect a server that reports fewer tokens than a prompt's images should have."""
    for prompt, output in zip(prompts, outputs, strict=True):
        if 0 < output.token_count < _count_image_tokens(prompt):
            remedy = """Start vLLM with --mm-processor-kwargs '{"max_pixels": 1843200}'."""
            return [Diagnostic(DiagnosticCode.RESIZED_IMAGE, f"The server downscaled the images. {remedy}")]
    return []


def _count_image_tokens(prompt: Prompt) -> int:
    return sum(math.prod(image.size) // _QWEN_TOKEN_SIDE_PIXELS**2 for image in prompt.images if image.has_fixed_size)
