"""The impossible-languages study of Kallini et al. (2024). docs/languages.md describes these names."""

from rayapp.languages.paper_corpus import perturb
from rayapp.languages.paper_recipes import generate
from rayapp.languages.studies import study

__all__ = ["generate", "perturb", "study"]
