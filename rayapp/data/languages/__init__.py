"""Sentences rewritten by a fixed rule: the impossible languages of Kallini et al. (2024)."""
