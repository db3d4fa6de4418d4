"""Estimates a run's memory on each worker, without weights, data or a GPU. `planner` is the entry point."""
