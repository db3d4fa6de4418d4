"""Tokenizers, and the tasks that turn pieces of input into shards."""
