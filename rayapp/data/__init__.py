"""From files to the rows of a step: records, tokenizers, shards and their order. No Ray and no torch."""
