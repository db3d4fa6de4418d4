"""The config of a declarative model, with Ludwig's keys. docs/ludwig-config.md describes them."""
