"""A tabular model's predictions, and their metrics."""
