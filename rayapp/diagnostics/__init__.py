"""What `rayapp check` tries on each worker, and what it makes of the results."""
