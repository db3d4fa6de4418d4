"""Hugging Face models, unmodified: configure, build, size, export and sample."""
