"""From the rows of a table to the batches of a tabular model."""
