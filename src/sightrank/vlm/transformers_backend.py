"""The transformers backend: any image-text-to-text model with its own processor, one whole prompt at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sightrank._util.progress import track_progress
from sightrank._util.scheduling import yield_to_scheduler
from sightrank.documents.lazy_image import LazyImage
from sightrank.errors import translate_model_errors
from sightrank.runtime import tensors
from sightrank.vlm import lora
from sightrank.vlm.adapter import Adapter
from sightrank.vlm.base import Capabilities, LogprobOutput, ModelInfo, Prompt
from sightrank.vlm.chat import RenderedPrompt, check_context_length
from sightrank.vlm.processors import build_chat_tokenizer, load_input_image


@dataclass(frozen=True)
class ForwardOutput:
    """The tensors of one forward pass, on the model's device."""

    logits: Tensor  # of the answer's first token
    hidden_state: Tensor  # the LM head's input for `logits`
    span_logprobs: Tensor  # the log-probability of each token of the scored text
    token_count: int


class TransformersBackend:
    """A backend without batching or caching. With `max_side=None`, only the processor resizes images."""

    capabilities = Capabilities()

    def __init__(
        self, processor: Any, model: Any, info: ModelInfo, max_side: int | None, adapter: Adapter | None = None
    ) -> None:
        self.info = info
        self.model = model
        self._processor = processor
        self._max_side = max_side
        self._adapter = adapter

        max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.context_length = max_positions or processor.tokenizer.model_max_length
        self.chat_tokenizer = build_chat_tokenizer(processor)
        self.tokenizer: Any | None = self.chat_tokenizer.tokenizer
        if adapter:
            lora.attach_adapter(model.get_decoder(), adapter)

    def prepare(self, prompts: Sequence[Prompt]) -> None:
        """Decode each image, so that an invalid one fails early. This backend has no cache to fill."""
        for prompt in prompts:
            for image in prompt.images:
                yield_to_scheduler()
                load_input_image(image, self._max_side)

    def has_image_embeddings(self, image: LazyImage) -> bool:
        return False

    def compute_logprobs(self, prompts: Sequence[Prompt]) -> list[LogprobOutput]:
        return [self._score_prompt(prompt) for prompt in track_progress("Scoring", prompts)]

    def run_forward_pass(self, prompt: Prompt) -> ForwardOutput:
        """Run one forward pass, in the training and gradient modes that the caller has set."""
        rendered_prompt = self.chat_tokenizer.render_prompt(prompt)
        span_positions = self.chat_tokenizer.find_span_positions(rendered_prompt)
        model_inputs = self._build_model_inputs(rendered_prompt.prefix + rendered_prompt.suffix, prompt.images)
        token_ids = model_inputs["input_ids"][0]
        self._check_context_length(len(token_ids))
        adapter_start = self._count_prefix_tokens(prompt, rendered_prompt) if prompt.uses_adapter else None

        # The logits at a position predict the next token.
        output_positions = [*(span_positions - 1).tolist(), -1]
        lm_head = self.model.get_output_embeddings()
        lm_head_inputs: list[Tensor] = []
        with (
            lm_head.register_forward_hook(lambda _layer, inputs, _output: lm_head_inputs.append(inputs[0])),
            _restrict_lm_head(lm_head, output_positions),
            lora.enable_adapter(adapter_start),
            translate_model_errors(Exception),
        ):
            logits = self.model(**model_inputs, use_cache=False).logits[0].float()

        span_ids = token_ids[span_positions.tolist()]
        span_logprobs = logits[:-1].log_softmax(-1).gather(1, span_ids[:, None])[:, 0]
        hidden_state = lm_head_inputs[-1][0, -1]
        return ForwardOutput(logits[-1], hidden_state, span_logprobs, len(token_ids))

    def _score_prompt(self, prompt: Prompt) -> LogprobOutput:
        label_ids = self.chat_tokenizer.get_label_ids(prompt.labels)
        yield_to_scheduler()
        with _use_inference_mode(self.model):
            output = self.run_forward_pass(prompt)
            logits = output.logits.cpu()
            hidden_state = output.hidden_state.float().cpu()
            span_logprobs = output.span_logprobs.cpu().numpy()

        if prompt.uses_adapter and self._adapter:
            decision_logits = self._adapter.compute_decision_logits(hidden_state.numpy(), len(label_ids))
            return LogprobOutput.from_decision_logits(decision_logits, output.token_count, span_logprobs)

        vocabulary_logprobs = logits.log_softmax(-1).numpy()
        top_tokens: tuple[str, ...] = ()
        if prompt.top_token_count:
            label_logprobs, top_tokens = self.chat_tokenizer.select_top_tokens(
                vocabulary_logprobs, prompt.top_token_count
            )
        else:
            label_logprobs = vocabulary_logprobs[list(label_ids)]
        log_normalizer = float(logits.logsumexp(0))
        return LogprobOutput(label_logprobs, output.token_count, span_logprobs, label_ids, top_tokens, log_normalizer)

    def _count_prefix_tokens(self, prompt: Prompt, rendered_prompt: RenderedPrompt) -> int:
        if not rendered_prompt.prefix:
            return 0
        prefix_images = [part for part in prompt.prefix if isinstance(part, LazyImage)]
        return int(self._build_model_inputs(rendered_prompt.prefix, prefix_images)["input_ids"].shape[1])

    def _build_model_inputs(self, text: str, images: Sequence[LazyImage]) -> Any:
        """Build the model's keyword arguments for a batch of one prompt."""
        image_arguments: dict[str, Any] = {}
        if images:
            image_arguments["images"] = [[load_input_image(image, self._max_side) for image in images]]
            if images[0].has_fixed_size:
                image_arguments["do_resize"] = False

        bos_token = self._processor.tokenizer.bos_token
        has_bos_token = bool(bos_token) and text.startswith(bos_token)
        model_inputs = self._processor(
            text=[text], return_tensors="pt", add_special_tokens=not has_bos_token, **image_arguments
        )
        return model_inputs.to(self.info.device, dtype=self.model.dtype)

    def _check_context_length(self, token_count: int) -> None:
        if self._max_side:
            check_context_length(token_count, self.context_length)
            return

        image_processor = self._processor.image_processor
        if hasattr(image_processor, "do_image_splitting"):
            remedy = 'Set processor.image_processor.do_image_splitting = False, or lower its size["longest_edge"].'
        elif hasattr(image_processor, "max_soft_tokens"):
            remedy = "Set processor.image_processor.max_soft_tokens lower."
        else:
            remedy = "Set processor.image_processor.size lower."
        check_context_length(token_count, self.context_length, remedy)


@contextmanager
def _use_inference_mode(model: nn.Module) -> Iterator[None]:
    """Lock the device and enter evaluation and inference mode. Restore each module's `training` flag on exit."""
    with tensors.use_device(str(model.device), exclusive=True):
        training_flags = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            with torch.inference_mode():
                yield
        finally:
            for module, is_training in training_flags:
                module.training = is_training


@contextmanager
def _restrict_lm_head(lm_head: nn.Module, positions: list[int]) -> Iterator[None]:
    """Compute logits at `positions` only, in float32. The model still applies later steps, such as a soft cap."""

    def select_positions(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0][:, positions]

    def recompute_in_float32(_layer: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        if logits.dtype == torch.float32 or type(lm_head) is not nn.Linear:
            return logits
        logits = tensors.compute_float32_logits(inputs[0], lm_head.weight)
        return logits if lm_head.bias is None else logits + lm_head.bias.float()

    with lm_head.register_forward_pre_hook(select_positions), lm_head.register_forward_hook(recompute_in_float32):
        yield
