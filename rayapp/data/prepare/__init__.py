"""From a recipe's sources to shards: the checks, and the tasks that read, tokenize and write each piece."""
