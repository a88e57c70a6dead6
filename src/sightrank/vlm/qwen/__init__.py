"""Qwen2-VL, Qwen3-VL and Qwen3.5 for the batched backend."""
