"""Text processing with no model: normalization, terms, BM25, chunks and snippets."""
