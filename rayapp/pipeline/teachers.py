"""Checks that a teacher reads tokens as its student does."""

import tempfile
from collections.abc import Callable

from rayapp import storage
from rayapp.data.tokenize.chat_setup import template_in_folder
from rayapp.data.tokenize.encoders import reference
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.models.preflight import preflight_tokenizer
from rayapp.pipeline.locating import tokenizer_in
from rayapp.recipe import Recipe


def require_teachers_vocabulary(
    recipe: Recipe, tokenizer: StoredTokenizer, tokens_folder: str, note: Callable[[str], None]
) -> None:
    """Equal sizes prove nothing, so every token is compared. `tokenizer` is the student's, complete."""
    name = recipe.train.teacher
    if not name or (name == recipe.tokenizer and not (tokenizer.markers or recipe.data.chat_template)):
        return
    with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
        try:
            theirs = preflight_tokenizer(tokenizer_in(recipe, name), recipe.model.trust_remote_code, folder)
        except UserError as error:
            raise UserError(f"train.distill.teacher needs its own tokenizer's files: {error}") from None
        own, other = reference(tokenizer, tokens_folder).vocabulary(), reference(theirs, folder).vocabulary()
        template = template_in_folder(storage.join(folder, theirs.folder))
    if own != other:
        first = min(number for _, number in own.items() ^ other.items())
        ours, its = (_spelling(one, first) for one in (own, other))
        remedy = (
            "Choose a teacher of the student's own family"
            if recipe.model.pretrained
            else "Remove 'tokenizer' and any markers to use the teacher's"
        )
        raise UserError(
            f"train.distill.teacher: {name} has another vocabulary than the student, with {len(other):,} tokens "
            f"against {len(own):,}. Id {first:,} is {its} for the teacher and {ours} for the student. {remedy}."
        )
    if template and tokenizer.chat and not tokenizer.chat.template.endswith(template):
        note(
            "Warning: the teacher has another chat template than the student, and reads conversations in the "
            f"student's. To give both the teacher's, set data.chat_template={name}."
        )


def _spelling(vocabulary: dict[str, int], number: int) -> str:
    return next((f"{token!r:.40}" for token, one in vocabulary.items() if one == number), "no token")
