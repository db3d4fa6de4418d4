"""Measuring a model: perplexity, SQuAD, and users' own evaluations. Each is a `task.Task`."""
