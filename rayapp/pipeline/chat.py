"""The chat template and special tokens that a recipe asks for."""

from rayapp.data.tokenize.chat_setup import BUILT_IN, is_template_text, read_template, with_chat
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.pipeline.locating import tokenizer_in
from rayapp.recipe import Recipe
from rayapp.reporting.progress import Progress


def with_recipes_chat(
    tokenizer: StoredTokenizer, recipe: Recipe, tokens_folder: str, progress: Progress
) -> StoredTokenizer:
    data, lora = recipe.data, recipe.model.lora
    if template := data.chat_template:
        by_name = template != BUILT_IN and not is_template_text(template)
        template = read_template(tokenizer_in(recipe, template) if by_name else template)
    made = with_chat(
        tokenizer, tokens_folder, progress.note, template, data.end_of_turn, data.template_arguments
    )
    frozen_embeddings = lora and not lora.embeddings
    if template and frozen_embeddings and recipe.train.spec.takes_conversations and len(made.stop_ids) > 1:
        progress.note(
            "Warning: if this model has never seen the template's tokens, it cannot learn to stop "
            "without model.lora.embeddings=true."
        )
    return made
