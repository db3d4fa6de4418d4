"""The config of a tabular model, with Ludwig's keys. docs/ludwig-config.md describes them."""
