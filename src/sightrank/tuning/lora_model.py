"""A backend whose adapter is being trained: peft's LoRA on the query side, and a float32 decision head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import peft
import torch
from torch import Tensor, nn

from sightrank.documents.lazy_image import LazyImage
from sightrank.runtime.checkpoint import Checkpoint
from sightrank.storage.disk_cache import NamedArrays
from sightrank.vlm import lora
from sightrank.vlm.base import Backend, Capabilities, LogprobOutput, Prompt
from sightrank.vlm.batched.backend import BatchedBackend
from sightrank.vlm.batched.batching import Batcher
from sightrank.vlm.loading import load_vlm
from sightrank.vlm.qwen.engine import QwenEngine
from sightrank.vlm.smolvlm.modules import Int8CacheDecoder
from sightrank.vlm.smolvlm.torch_engine import TorchEngine
from sightrank.vlm.transformers_backend import TransformersBackend

# The paper's values. Its dropout is omitted, since that is slow on a CPU and runs are short.
_LORA_RANK = 16
_LORA_ALPHA = 32


@dataclass(frozen=True)
class ForwardOutput:
    """The differentiable output for one prompt.

    Attributes:
        logits: One for each of the prompt's answer words.
        span_logprobs: The log-probability of each token in the prompt's scored span.
        token_count: The prompt's length.
    """

    logits: Tensor
    span_logprobs: Tensor
    token_count: int


class LoraModel:
    """A trainable `Backend`. Prefixes, images and prompts that aren't `tuned` go to `base_backend` and its cache.

    Args:
        base_backend: The frozen model.
        checkpoint: The source of a trainable copy, if the backend's engine can't be trained.
        answer_words: The decision head has a row for each.
        adapts_mlp: Whether the MLPs are adapted, as in the paper, or only attention.

    Attributes:
        parameters: The trainable tensors. Their names are a stored format, in adapters and the training state.
    """

    capabilities = Capabilities()

    def __init__(
        self, base_backend: Backend, checkpoint: Checkpoint, answer_words: Sequence[str], *, adapts_mlp: bool
    ) -> None:
        assert isinstance(base_backend, BatchedBackend | TransformersBackend)
        self._base_backend = base_backend
        self.info = base_backend.info
        self.context_length = base_backend.context_length
        self.tokenizer = base_backend.tokenizer

        if isinstance(base_backend, TransformersBackend):
            model = base_backend.model
            decoder = model.get_decoder()
        else:
            self._engine = _open_trainable_engine(base_backend, checkpoint)
            model = self._engine.model
            decoder = self._engine.text_model
        self._dtype = model.dtype

        token_ids = list(base_backend.chat_tokenizer.get_label_ids(answer_words))
        head_weight = model.get_output_embeddings().weight[token_ids].float()
        self.parameters = {
            "head.weight": nn.Parameter(head_weight),
            "head.bias": nn.Parameter(torch.zeros_like(head_weight[:, 0])),
            **_inject_lora_layers(decoder, adapts_mlp=adapts_mlp),
        }

    def export_arrays(self) -> NamedArrays:
        """Return the parameters in the form of `Adapter.arrays`: LoRA's factors are scaled, and in float16."""
        arrays = {}
        for name, parameter in self.parameters.items():
            dtype = "float32" if name.startswith("head.") else "float16"
            scaled_array = parameter.detach().cpu().numpy() * _get_export_scale(name)
            arrays[name] = scaled_array.astype(dtype)
        return arrays

    @torch.no_grad()
    def load_arrays(self, arrays: NamedArrays) -> None:
        """Invert `export_arrays`."""
        for name, array in arrays.items():
            self.parameters[name].copy_(torch.from_numpy(array).float() / _get_export_scale(name))

    def forward(self, prompts: Sequence[Prompt]) -> list[ForwardOutput]:
        """Run `prompts` with the adapter, recording gradients."""
        if isinstance(self._base_backend, BatchedBackend):
            return self._forward_from_prefixes(self._base_backend, prompts)
        outputs = []
        for prompt in prompts:
            result = self._base_backend.run_forward_pass(prompt)
            outputs.append(
                ForwardOutput(self._apply_head(result.hidden_state, prompt), result.span_logprobs, result.token_count)
            )
        return outputs

    def compute_logprobs(self, prompts: Sequence[Prompt]) -> list[LogprobOutput]:
        base_outputs = iter(
            self._base_backend.compute_logprobs([prompt for prompt in prompts if not prompt.uses_adapter])
        )
        with torch.no_grad():
            forward_outputs = self.forward([prompt for prompt in prompts if prompt.uses_adapter])
        tuned_outputs = map(_to_logprob_output, forward_outputs)
        return [next(tuned_outputs if prompt.uses_adapter else base_outputs) for prompt in prompts]

    def prepare(self, prompts: Sequence[Prompt]) -> None:
        self._base_backend.prepare(prompts)

    def has_image_embeddings(self, image: LazyImage) -> bool:
        return self._base_backend.has_image_embeddings(image)

    def _forward_from_prefixes(self, backend: BatchedBackend, prompts: Sequence[Prompt]) -> list[ForwardOutput]:
        """Continue each prompt from the KV cache of its prefix, which `backend` computes without the adapter."""
        engine = self._engine
        jobs = backend.build_suffix_jobs(prompts)
        token_counts = [job.cache_length + len(job.token_ids) for job in jobs]
        if backend.info.dtype == "int8":  # train on that engine's prefixes, since the adapter will be applied to them
            for job in jobs:
                kv_cache = Int8CacheDecoder.unpack_vectors(*map(engine.from_host, job.kv_cache))
                job.kv_cache = (kv_cache.to(self._dtype),)
                job.image_embeddings = [engine.from_host(image_embeddings) for image_embeddings in job.image_embeddings]

        with lora.enable_adapter(0):
            Batcher(engine).run_jobs(jobs, "Scoring")

        outputs = []
        for prompt, job, token_count in zip(prompts, jobs, token_counts, strict=True):
            span_logprobs = torch.cat(job.logprobs)[:-1, 0]
            outputs.append(ForwardOutput(self._apply_head(job.hidden_state, prompt), span_logprobs, token_count))
        return outputs

    def _apply_head(self, hidden_state: Tensor, prompt: Prompt) -> Tensor:
        logits = nn.functional.linear(
            hidden_state.float(), self.parameters["head.weight"], self.parameters["head.bias"]
        )
        return logits[: len(prompt.labels)]


def _open_trainable_engine(backend: BatchedBackend, checkpoint: Checkpoint) -> QwenEngine | TorchEngine:
    """Share Qwen's engine, which is too large to load twice. Load SmolVLM again, since its engine may be compiled."""
    if isinstance(backend.engine, QwenEngine):
        return backend.engine
    processor, model = load_vlm(checkpoint, backend.info.device, backend.info.dtype.replace("int8", "auto"))
    return TorchEngine(processor, model, head_dtype=model.dtype)


def _inject_lora_layers(decoder: Any, *, adapts_mlp: bool) -> dict[str, nn.Parameter]:
    """Add LoRA to the linear layers of `decoder`, and return the factors under transformers' module paths."""
    target_patterns = ("attn.", "mlp.") if adapts_mlp else ("attn.",)
    layer_names = []
    for name, module in decoder.named_modules():
        if isinstance(module, nn.Linear) and any(pattern in name for pattern in target_patterns):
            layer_names.append(name)
    lora_config = peft.LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_ALPHA, target_modules=layer_names)
    peft.inject_adapter_in_model(lora_config, decoder)

    factors = {}
    for name in layer_names:
        layer = decoder.get_submodule(name)
        down_projection = layer.lora_A["default"].float()
        up_projection = layer.lora_B["default"].float()
        up_projection.register_forward_hook(lambda _module, _inputs, delta: lora.mask_delta(delta))
        factors[f"{name}.down"] = down_projection.weight
        factors[f"{name}.up"] = up_projection.weight
    return factors


def _to_logprob_output(output: ForwardOutput) -> LogprobOutput:
    return LogprobOutput.from_decision_logits(
        output.logits.cpu().numpy(), output.token_count, output.span_logprobs.cpu().numpy()
    )


def _get_export_scale(parameter_name: str) -> float:
    return _LORA_ALPHA / _LORA_RANK if parameter_name.endswith(".up") else 1.0
