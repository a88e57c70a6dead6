"""Times the Qwen backend beside sentence-transformers' CrossEncoder, on random weights in Qwen3-VL-2B's shapes.

python benchmarks/large_model.py PDF [--device cuda] [--layers N] [--tokens N]

Both get the PDF's first 16 pages as the same pixels, and run in bfloat16 if the device supports it.
On a CPU, try --layers 4 --tokens 250.
"""

import itertools
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import transformers
from harness import DEPTH, create_parser, measure_seconds
from PIL import Image
from torch import nn

from sightrank import Reranker, pdf_pages
from sightrank.documents.lazy_image import TokenAlignedImage
from sightrank.ranking.cascade import CascadeRanker
from sightrank.runtime.loading import select_dtype
from sightrank.vlm.batched.backend import BatchedBackend
from sightrank.vlm.processors import load_processor
from sightrank.vlm.qwen.engine import QwenEngine

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny_qwen

REPETITION_COUNT = 3
PEER_BATCH_SIZES = (4, 16)
TOKEN_SIDE_PIXELS = 32
MIN_PAGE_TOKENS = 4
MAX_SIDE = 2048
WARM_UP_IMAGE_COUNT = 2

QUERY_TEMPLATE = "{{ messages[0].content[0].text }}"
PAGE_TEMPLATE = "{{ messages[1].content[0].text or '" + tiny_qwen.IMAGE_PLACEHOLDER + "' }}"


class Prompt(NamedTuple):
    system: str
    user: str


# By model name, from which sightrank selects the same prompt.
PROMPTS = {
    "Qwen3-VL-Reranker": Prompt(
        system="Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".',
        user="<Instruct>: Given a search query, retrieve relevant candidates that answer the query."
        f"<Query>:{QUERY_TEMPLATE}\n<Document>:{PAGE_TEMPLATE}",
    ),
    "LightOn-rerank-PW": Prompt(
        system="Judge whether the document is relevant to the query. Answer Yes or No.",
        user=f"{PAGE_TEMPLATE}Given a query, determine if the document image is relevant. "
        f"The query is: {QUERY_TEMPLATE}",
    ),
}


def generate_queries() -> Iterator[str]:
    """Yield distinct queries, so that none is cached."""
    for year in itertools.count(2000):
        yield f"What was the operating income in {year}, and how did it change?"


def write_model(directory: Path, layer_count: int | None, sample_query: str) -> Path:
    """Save random weights in Qwen3-VL-2B's shapes. `layer_count` replaces the depth of its encoder and its decoder."""
    text_config = {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": layer_count or 28,
        "vocab_size": 151_936,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "initializer_range": 0.02,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
    }
    vision_config = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "depth": layer_count or 24,
        "num_heads": 16,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [0, 1, 2] if layer_count else [5, 11, 17],
    }
    tokenizer_texts = [sample_query, "system user assistant", *itertools.chain(*PROMPTS.values())]
    config = {"text_config": text_config, "vision_config": vision_config}
    return tiny_qwen.save_qwen(directory, "qwen3_vl", config, tokenizer_texts)


def build_chat_template(prompt: Prompt) -> str:
    return (
        f"<|im_start|>system\n{prompt.system}<|im_end|>\n"
        f"<|im_start|>user\n{prompt.user}<|im_end|>\n"
        "<|im_start|>assistant{{ '\\n' }}"
    )


@dataclass(frozen=True)
class Benchmark:
    """The inputs that both systems get, and the forward calls of the last timed ranking."""

    images: Sequence[Image.Image]
    queries: Iterator[str]
    device: str
    call_counts: Counter[str] = field(default_factory=Counter)

    def time_sightrank(self, model_directory: Path) -> None:
        dtype = select_dtype(self.device)
        with Reranker(model_directory, device=self.device, dtype=dtype, detail=MAX_SIDE) as reranker:
            ranker = reranker.components.ranker
            assert isinstance(ranker, CascadeRanker) and isinstance(ranker.backend, BatchedBackend)
            engine = ranker.backend.engine
            assert isinstance(engine, QwenEngine)

            with self._count_calls(engine.model.model.visual, engine.text_model.layers[0]):
                reranker.rank("warm up", self.images[:WARM_UP_IMAGE_COUNT])
                clear_cache = reranker.components.store.memory_cache.clear
                self._report_timing("sightrank, cold", partial(reranker.rank, candidates=self.images), clear_cache)
                handles = reranker.prepare(self.images)
                self._report_timing("sightrank, cached", partial(reranker.rank, candidates=handles))

    def time_peer(self, model_directory: Path, prompt: Prompt) -> None:
        # On demand, because the import takes seconds.
        from sentence_transformers import CrossEncoder
        from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

        with ExitStack() as stack:
            if not find_spec("torchvision"):  # the stock processor needs it, though only for videos
                processor = load_processor(model_directory)
                stack.enter_context(
                    mock.patch.object(transformers.AutoProcessor, "from_pretrained", return_value=processor)
                )
            model_options = {"dtype": select_dtype(self.device)}
            module = Transformer(str(model_directory), transformer_task="any-to-any", model_kwargs=model_options)
        module.processor.chat_template = build_chat_template(prompt)
        yes_id, no_id = module.processor.tokenizer.convert_tokens_to_ids(["yes", "no"])
        encoder = CrossEncoder(modules=[module, LogitScore(yes_id, no_id)], device=self.device)

        def score_images(query: str, batch_size: int) -> None:
            encoder.predict([(query, image) for image in self.images], batch_size=batch_size)

        with self._count_calls(module.model.model.visual, module.model.get_decoder().layers[0]):
            encoder.predict([("warm up", image) for image in self.images[:WARM_UP_IMAGE_COUNT]])
            for batch_size in PEER_BATCH_SIZES:
                title = f"CrossEncoder, batches of {batch_size}"
                self._report_timing(title, partial(score_images, batch_size=batch_size))

    @contextmanager
    def _count_calls(self, vision_encoder: nn.Module, decoder_layer: Any) -> Iterator[None]:
        """Count forward calls. The vision encoder's class is patched, because sightrank runs a copy of the module."""
        encoder_class = type(vision_encoder)
        original_forward = encoder_class.forward

        @wraps(original_forward)
        def count_encoder_call(*arguments: Any, **options: Any) -> Any:
            self.call_counts["vision encoder"] += 1
            return original_forward(*arguments, **options)

        def count_decoder_call(*_: object) -> None:
            self.call_counts["decoder"] += 1

        with (
            mock.patch.object(encoder_class, "forward", count_encoder_call),
            decoder_layer.input_layernorm.register_forward_hook(count_decoder_call),
        ):
            yield

    def _report_timing(
        self, title: str, rank_images: Callable[[str], object], clear_cache: Callable[[], None] | None = None
    ) -> None:
        durations = []
        for _ in range(REPETITION_COUNT):
            if clear_cache:
                clear_cache()
            self.call_counts.clear()
            durations.append(measure_seconds(rank_images, next(self.queries)))

        calls = ", ".join(f"{self.call_counts[name]} {name}" for name in ("vision encoder", "decoder"))
        print(f"  {title}: {median(durations):.2f} s; calls: {calls}", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("pdf_path", type=Path, metavar="PDF")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", dest="layer_count", type=int, help="in the encoder and the decoder, at least 4")
    parser.add_argument("--tokens", dest="max_page_tokens", type=int, default=1800, help="the maximum for a page")
    arguments = parser.parse_args()

    token_range = (MIN_PAGE_TOKENS, arguments.max_page_tokens)
    pages = pdf_pages(arguments.pdf_path, range(1, DEPTH + 1))
    images = [TokenAlignedImage(page.content, TOKEN_SIDE_PIXELS, token_range).load() for page in pages]
    page_token_count = images[0].width * images[0].height // TOKEN_SIDE_PIXELS**2
    benchmark = Benchmark(images, generate_queries(), arguments.device)

    with tempfile.TemporaryDirectory() as scratch_directory:
        model_directory = write_model(Path(scratch_directory, "model"), arguments.layer_count, next(benchmark.queries))
        for model_name, prompt in PROMPTS.items():
            print(f"{model_name}'s prompt, {page_token_count} tokens a page")
            model_directory = model_directory.rename(model_directory.with_name(model_name))
            benchmark.time_sightrank(model_directory)
            benchmark.time_peer(model_directory, prompt)


if __name__ == "__main__":
    main()
