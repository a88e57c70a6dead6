"""Loads queries, candidates and their files lazily, and identifies each by a digest of its content."""
