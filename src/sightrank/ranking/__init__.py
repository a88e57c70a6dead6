"""Ranks one list of candidates: preprocess, prefilter, score, fuse."""
