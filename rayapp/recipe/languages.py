"""The names of the perturbed languages, and the keys of a study. docs/languages.md describes them."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from rayapp.errors import UserError
from rayapp.recipe.section import Paths, Section, names_or_pattern, suggestion

PAPER_TOKENIZER = "openai-community/gpt2"
TRAIN_SETS = ("100M", "10M")
LANGUAGES = (
    *("shuffle_control", "shuffle_nondeterministic"),
    *("shuffle_deterministic21", "shuffle_deterministic57", "shuffle_deterministic84"),
    *("shuffle_local3", "shuffle_local5", "shuffle_local10", "shuffle_even_odd"),
    *("reverse_control", "reverse_partial", "reverse_full"),
    *("hop_control", "hop_tokens4", "hop_words4"),
)


def known_language(name: str) -> str:
    if name not in LANGUAGES and not re.fullmatch(r"[\w.]+:\w+", name):
        advice = suggestion(name, LANGUAGES) or f" There are {', '.join(LANGUAGES)}, and MODULE:FUNCTION."
        raise ValueError(f"there is no language {name!r:.60}.{advice}")
    return name


def require_language(name: str) -> str:
    """Check a name that does not come from a recipe."""
    try:
        return known_language(name)
    except ValueError as error:
        raise UserError(str(error).replace("there is", "There is", 1)) from None


LanguageName = Annotated[str, AfterValidator(known_language), names_or_pattern(LANGUAGES, ":")]
Label = Annotated[str, Field(pattern=r"^\w[\w.-]{0,39}$")]


class Study(Section):
    languages: Annotated[list[LanguageName], Field(min_length=1)]
    """The languages to train a model on."""
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0, 14, 41, 53, 96]
    """A model is trained with each. They decide weights, order and the sample, never the perturbation."""
    position_embeddings: Annotated[list[bool], Field(min_length=1)] = [True]
    """`[true, false]` trains each model with and without position embeddings."""
    test: Paths = []
    """Files of test sentences. Default: the third share of `data.split`."""
    test_sentences: PositiveInt = 1000
    """How many of each test file's affected sentences are sampled."""
    also_test: list[LanguageName] = []
    """Languages that each model with the same markers is also scored on."""
    train_set: Label = "100M"
    """A label for the training set, in the names of the result files."""
    weights: Label = "randinit"
    """A label for the initial weights, in the names of the result files."""
