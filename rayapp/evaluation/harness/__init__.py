"""Benchmarks as lm-evaluation-harness defines and scores them. rayapp answers their requests. See docs/benchmarks.md."""
