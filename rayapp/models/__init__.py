"""Hugging Face models, unmodified: configure, build, load, adapt, quantize and export."""
