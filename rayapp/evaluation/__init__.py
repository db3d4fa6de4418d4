"""Measuring a model: perplexity, and SQuAD's exact match and F1."""
