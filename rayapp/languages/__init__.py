"""The impossible-languages study of Kallini et al. (2024). docs/languages.md describes these names."""

from rayapp.languages.configs import generate
from rayapp.languages.folders import perturb
from rayapp.languages.studying import study

__all__ = ["generate", "perturb", "study"]
