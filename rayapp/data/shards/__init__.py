"""The files of tokens, their checksums, and the corpus that lists them."""
