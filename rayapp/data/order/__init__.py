"""Which rows make the batch of each step, and reading them."""
