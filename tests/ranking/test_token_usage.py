"""The token counts that a result reports for the encoders."""

from collections import Counter


def test_usage_equals_tokens_that_encoders_received(default_reranker, monkeypatch):
    token_counts = Counter()

    def count_tokens(role, engine):
        original_read_tokens = engine.encode_tokens

        def read_counted_tokens(rows):
            token_counts[role] += sum(row.shape[1] for row in rows)
            return original_read_tokens(rows)

        monkeypatch.setattr(engine, "encode_tokens", read_counted_tokens)

    # At its first use, the text encoder also embeds its reference sentences.
    default_reranker.rank("When do owls hunt?", ["Add two spoons of sugar.", "Owls hunt at night."])
    encoders = default_reranker.components.encoders
    count_tokens("text", encoders.text.engine)
    count_tokens("cross", encoders.cross.engine)

    result = default_reranker.rank("What do herons eat?", ["Herons eat fish.", "A heron eats frogs too."])

    assert token_counts.keys() == {"text", "cross"}
    assert {usage.role: usage.tokens for usage in result.usage} == dict(token_counts)


def test_usage_is_unchanged_for_cached_inputs(default_reranker):
    cold_result = default_reranker.rank("Where do bats sleep?", ["Bats sleep in caves."])
    cached_result = default_reranker.rank("Where do bats sleep?", ["Bats sleep in caves."])
    assert cached_result.total_tokens == cold_result.total_tokens
