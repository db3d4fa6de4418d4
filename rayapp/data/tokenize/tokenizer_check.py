"""A stored tokenizer's folder is named by its files' content, so the name is its checksum."""

from rayapp import storage
from rayapp.data.tokenize.tokenizer import StoredTokenizer, is_intact
from rayapp.errors import Damaged


def require_intact(tokenizer: StoredTokenizer, tokens_folder: str) -> None:
    if not is_intact(tokenizer.folder, tokens_folder):
        uri = storage.join(tokens_folder, tokenizer.folder)
        cause = "its files are not those that it was named for" if storage.list_names(uri) else ""
        raise Damaged(uri, cause, "Run `rayapp prepare` with the run's recipe to have it stored again.")
