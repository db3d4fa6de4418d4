"""The stored files of tokens and of rows, their checksums, and the corpus that lists them."""
