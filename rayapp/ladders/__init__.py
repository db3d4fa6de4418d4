"""Scaling ladders: which sizes and lengths to train, and the laws that are fitted to them."""
