"""The tests that `rayapp check` runs on each worker, and the comparison of their results."""
