"""A search runs each stage once, and passes its results to the next."""

from collections import Counter

import pytest
from disks import write_files

from sightrank.encoders.models import TextEncoder
from sightrank.ranking.extractors import LexicalExtractor

QUERY = "When does the museum open?"
TEXTS_BY_PATH = {
    "museum.txt": "The museum opens at nine.",
    "tides.txt": "Tides rise twice a day.",
    "pets.txt": "Dogs must stay on a lead.",
}
TINY_MEMORY_GB = 1e-7  # 100 bytes, which is less than one embedding


@pytest.fixture(scope="module")
def docs(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("docs"), TEXTS_BY_PATH)


@pytest.mark.parametrize("encoders", ["auto", "none"])
def test_search_extracts_prefilter_features_once(make_reranker, docs, monkeypatch, encoders):
    extraction_counts = Counter()
    extract = LexicalExtractor.extract

    def count_extractions(extractor, batch, records):
        extraction_counts.update(record.content.text for record in records)
        return extract(extractor, batch, records)

    monkeypatch.setattr(LexicalExtractor, "extract", count_extractions)

    make_reranker(encoders=encoders).search(QUERY, docs)

    assert extraction_counts == dict.fromkeys(TEXTS_BY_PATH.values(), 1)


def test_result_is_independent_of_memory_budget(reranker, make_reranker, docs):
    expected = reranker.search(QUERY, docs)

    result = make_reranker(memory_gb=TINY_MEMORY_GB).search(QUERY, docs)

    assert [hit.id for hit in result] == [hit.id for hit in expected]
    assert [hit.score for hit in result] == pytest.approx([hit.score for hit in expected])
    assert [hit.relevance for hit in result] == pytest.approx([hit.relevance for hit in expected])


def test_search_without_memory_cache_encodes_each_text_once(make_reranker, docs, monkeypatch):
    encoding_counts = Counter()
    encode = TextEncoder.encode

    def count_encodings(encoder, texts):
        encoding_counts.update(text for text in texts if text in TEXTS_BY_PATH.values())
        return encode(encoder, texts)

    monkeypatch.setattr(TextEncoder, "encode", count_encodings)
    reranker = make_reranker(memory_gb=TINY_MEMORY_GB)

    reranker.search(QUERY, docs)
    reranker.search("May I bring my dog?", docs)

    assert encoding_counts == dict.fromkeys(TEXTS_BY_PATH.values(), 1)


def test_timings_cover_every_stage(make_reranker, docs):
    result = make_reranker(encoders="none").search(QUERY, docs)

    assert list(result.timings) == ["index", "retrieve", "preprocess", "prefilter", "score", "fuse", "highlight"]
    assert min(result.timings.values()) >= 0
