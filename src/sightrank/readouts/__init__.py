"""Readouts, which write a VLM's prompts and convert its log-probabilities to features."""
