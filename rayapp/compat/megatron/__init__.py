"""Megatron's GPT datasets, with no Ray and nothing to compile. docs/megatron.md describes these names."""

from rayapp.compat.megatron.datasets import NullTokenizer, build_datasets

__all__ = ["NullTokenizer", "build_datasets"]
