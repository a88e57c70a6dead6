"""Evaluation: compares the reranker with the first stage on a labelled set, and writes a report."""
