"""A declarative model's predictions, and the statistics of them."""
