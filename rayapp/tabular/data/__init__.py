"""From the rows of a table to the batches of a declarative model."""
