"""Parallel layouts and small budgets: what they hold, what they send, and whether they agree with one worker."""
