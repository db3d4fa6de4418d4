"""Ludwig's command line on our engine. docs/ludwig.md describes it."""
