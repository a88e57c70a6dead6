"""Measures search's first stage on an index of 10,000 and of 100,000 pages, in files of 20.

python benchmarks/large_index.py DIRECTORY --out DIR

The pages reuse the text of DIRECTORY's PDFs in turn, and have random embeddings. The queries, from its questions.csv,
and the file that changes go through the real encoder. No VLM runs.
"""

import argparse
import json
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from harness import DEPTH, convert_maxrss_to_gb, create_parser, format_index_size, measure_seconds, run_process

from sightrank import Reranker, pdf_pages
from sightrank._util.digests import hash_values
from sightrank.components import Components
from sightrank.documents.inputs import Content
from sightrank.documents.scanning import DiscoveredFile, scan_paths
from sightrank.documents.source import get_file_state
from sightrank.encoders.models import split_text_chunks
from sightrank.evaluation.sources import open_dataset
from sightrank.search.mounts import get_device_chain
from sightrank.search.scope import FileScope
from sightrank.storage.index import Index
from sightrank.storage.index_rows import FileRow, IndexDocument, IndexEntry
from sightrank.text.normalization import normalize_text, unwrap_paragraphs
from sightrank.text.terms import extract_terms

PAGE_COUNTS = (10_000, 100_000)
PAGES_PER_FILE = 20
FILES_PER_DIRECTORY = 100
EMBEDDING_STANDARD_DEVIATION = 0.05
MAX_TEXT_CHARACTERS = 5000  # a text, unlike a page, would be truncated to the VLM's context
WARM_QUERY_COUNT = 10


@dataclass(frozen=True)
class SourcePage:
    text: str
    terms: list[str]
    chunk_count: int


def read_source_pages(source_directory: Path) -> list[SourcePage]:
    """Read the pages that have a text layer."""
    source_pages = []
    for pdf_path in sorted(source_directory.glob("*.pdf")):
        for page in pdf_pages(pdf_path):
            text = unwrap_paragraphs(normalize_text(page.content.text))
            if text:
                source_pages.append(SourcePage(text, extract_terms(text), len(split_text_chunks(text))))
    return source_pages


def write_placeholder_files(document_directory: Path, file_count: int) -> None:
    for file_index in range(file_count):
        path = document_directory / str(file_index // FILES_PER_DIRECTORY) / f"report {file_index}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(file_index))


def store_document(index: Index, file: DiscoveredFile, document: IndexDocument) -> None:
    """Store `document` as the current content of `file`, so that no update reads the file."""
    with index.database.open_transaction():
        document_id = index.add_document(document)
        state = get_file_state(file.real_path)
        device_chain = get_device_chain(file.real_path)
        index.set_file(file.location, FileRow(file.real_path, state, device_chain, document_id, failure=None))


def build_index(components: Components, source_directory: Path, document_directory: Path, page_count: int) -> None:
    """Write placeholder files, and index each one as `PAGES_PER_FILE` synthetic pages."""
    source_pages = read_source_pages(source_directory)
    write_placeholder_files(document_directory, page_count // PAGES_PER_FILE)
    indexer = components.index_manager.build_indexer()
    component_versions = {name: indexer.get_component_version(name) for name in ("version", "text")}
    assert components.encoders.text is not None
    embedding_dimension = components.encoders.text.embedding_dimension
    rng = np.random.default_rng(0)

    for file_index, file in enumerate(scan_paths(document_directory).files):
        document = IndexDocument(str(file_index), str(file_index), component_versions, PAGES_PER_FILE, omissions=[])
        for page_number in range(1, PAGES_PER_FILE + 1):
            source_page = source_pages[(file_index * PAGES_PER_FILE + page_number) % len(source_pages)]
            # The suffix makes the text unique, because search would merge duplicates.
            text = f"{source_page.text[:MAX_TEXT_CHARACTERS].rstrip()} {file_index}/{page_number}"
            embeddings = rng.normal(0, EMBEDDING_STANDARD_DEVIATION, (source_page.chunk_count, embedding_dimension))
            entry = IndexEntry(
                number=page_number,
                fields={"place": {"page": page_number}, "text": text},
                terms=source_page.terms,
                text_digest=hash_values(text),
                image_digest=None,
                text_embeddings=embeddings,
            )
            document.entries.append(entry)
        store_document(components.index_manager.index, file, document)


def measure_first_stage(components: Components, source_directory: Path, document_directory: Path) -> dict[str, str]:
    """Time the first query, later ones, and one after a file has changed. Each includes the scan of the files."""
    dataset = open_dataset(str(source_directory))
    query_ids = dataset.judged_query_ids[: WARM_QUERY_COUNT + 1]
    cold_query, *warm_queries = [Content(dataset.queries[query_id]()) for query_id in query_ids]
    index_manager = components.index_manager
    selector = components.search_service.selector

    def run_first_stage(query: Content) -> None:
        listing = index_manager.update(scan_paths(document_directory))
        selector.select(FileScope(listing.index, listing.files, query, components.store), query, DEPTH)

    cold_seconds = measure_seconds(run_first_stage, cold_query)
    warm_durations = [measure_seconds(run_first_stage, query) for query in warm_queries]

    seconds_before_change = measure_seconds(run_first_stage, warm_queries[0])
    changed_file = next(document_directory.rglob("*.txt"))
    changed_file.write_text(f"Changed at {time.time()}. " + "The pump has a new seal. " * 200)
    seconds_after_change = measure_seconds(run_first_stage, warm_queries[0])

    peak_memory_gb = convert_maxrss_to_gb(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return {
        "the first query": f"{cold_seconds:.2f} s",
        "a later one": f"{median(warm_durations):.3f} s, at worst {max(warm_durations):.3f}",
        "a changed file adds": f"{seconds_after_change - seconds_before_change:.2f} s",
        "peak memory": f"{peak_memory_gb:.2f} GB",
        "on disk": format_index_size(index_manager.index.database),
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("source_directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("--out", dest="output_directory", type=Path, required=True, metavar="DIR")
    parser.add_argument("--worker", dest="worker_page_count", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    page_counts = [arguments.worker_page_count] if arguments.worker_page_count else PAGE_COUNTS
    for page_count in page_counts:
        cache_directory = arguments.output_directory.resolve() / str(page_count)
        document_directory = cache_directory / "docs"
        components = Reranker(cache_dir=cache_directory).components
        if arguments.worker_page_count:
            print(json.dumps(measure_first_stage(components, arguments.source_directory, document_directory)))
            return

        if not document_directory.exists():
            build_index(components, arguments.source_directory, document_directory, page_count)
        # Measured in a new process, so that the first query is cold.
        result = run_process([sys.executable, *sys.argv, "--worker", page_count])
        print(page_count, result.output, flush=True)


if __name__ == "__main__":
    main()
