"""Examples, which unlike text are kept whole: their shards, their rows and their batches."""
