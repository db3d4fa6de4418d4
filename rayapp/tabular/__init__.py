"""Declarative models of tables, from their config to their predictions. `compat.ludwig` is their command line."""
