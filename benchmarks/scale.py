"""Measures the time and memory of whole commands, at a typical size and at ten times that, on a tiny random model.

python benchmarks/scale.py
"""

import sys
import tempfile
from pathlib import Path

from harness import SIGHTRANK_COMMAND, create_parser, run_process

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import samples

PAGE_COUNT = 400
CANDIDATE_COUNT = 100
SCALE_FACTORS = (1, 10)
SCAN_SIZE = (400, 300)


def write_tiny_model(directory: Path) -> None:
    """Save the model from another process, because a child's peak memory starts from its parent's."""
    tests_directory = str(Path(samples.__file__).parent)
    code = f"import sys; sys.path.insert(0, {tests_directory!r}); import tiny; tiny.save_smolvlm({str(directory)!r})"
    run_process([sys.executable, "-c", code])


def write_dataset_without_run(directory: Path, pdf_path: Path, page_count: int) -> Path:
    """Write a labelled set whose corpus is the PDF's pages."""
    dataset_directory = samples.write_dataset(directory)
    rows = [{"id": f"d{index}", "pdf": str(pdf_path), "page": index + 1} for index in range(page_count)]
    samples.write_jsonl(dataset_directory / "corpus.jsonl", rows)
    (dataset_directory / "first_stage.run").unlink()
    return dataset_directory


def prepare_commands(directory: Path, page_count: int, candidate_count: int) -> dict[str, list[object]]:
    """Write the inputs of one size into `directory`, and return each command's arguments by its title."""
    (directory / "docs").mkdir(parents=True)
    page_texts = [samples.build_page_text(f"topic {index}") * 3 for index in range(page_count)]
    pdf_path = samples.write_pdf(directory / "docs/long.pdf", page_texts)
    dataset_directory = write_dataset_without_run(directory / "set", pdf_path, page_count)

    tiff_path = directory / "scans.tif"
    first_image, *other_images = [samples.build_noise_image(seed, SCAN_SIZE) for seed in range(candidate_count)]
    first_image.save(tiff_path, save_all=True, append_images=other_images)

    request = {"query": "red", "candidates": [f"text {index}" for index in range(candidate_count)]}
    requests_path = samples.write_jsonl(directory / "requests.jsonl", [request])

    cache_flags = ["--cache-dir", directory / "cache"]
    return {
        "index, one PDF": ["index", pdf_path, *cache_flags],
        "search, indexed": ["search", "topic 7", pdf_path, *cache_flags],
        "eval, with its own first stage": ["eval", dataset_directory, "--out", directory / "report", *cache_flags],
        "rank, pages of one TIFF": ["rank", "red", tiff_path],
        "rank, texts under choice": ["rank", "--requests", requests_path, "--readout", "choice"],
    }


def main() -> None:
    create_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch_name:
        scratch_directory = Path(scratch_name)
        write_tiny_model(scratch_directory)
        model_flags = ["--model", scratch_directory, "--detail", 128, "--encoders", "none"]
        commands_by_size = [
            prepare_commands(scratch_directory / str(factor), factor * PAGE_COUNT, factor * CANDIDATE_COUNT)
            for factor in SCALE_FACTORS
        ]

        for title in commands_by_size[0]:
            cells = [title]
            for commands in commands_by_size:
                result = run_process([*SIGHTRANK_COMMAND, *commands[title], *model_flags])
                cells.append(f"{result.seconds:.1f} s, {result.peak_memory_gb:.2f} GB")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
