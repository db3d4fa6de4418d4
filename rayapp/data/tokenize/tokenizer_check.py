"""A stored tokenizer's folder is named by its files' content, so the name is its checksum."""

from typing import TYPE_CHECKING

from rayapp import storage
from rayapp.errors import Damaged

if TYPE_CHECKING:
    from rayapp.data.tokenize.tokenizer import StoredTokenizer


def is_intact(folder: str, tokens_folder: str) -> bool:
    """`folder` is relative to the folder of shards."""
    uri = storage.join(tokens_folder, folder)
    names = [name for name in storage.file_sizes(uri) if "." in name and not name.startswith(".")]
    files = {name: storage.file_checksum(storage.join(uri, name)) for name in names}
    return storage.digest(files) == folder.rpartition("/")[2]


def require_intact(tokenizer: "StoredTokenizer", tokens_folder: str) -> None:
    if not is_intact(tokenizer.folder, tokens_folder):
        uri = storage.join(tokens_folder, tokenizer.folder)
        cause = "its files are not those that it was named for" if storage.list_names(uri) else ""
        raise Damaged(uri, cause, "Run `rayapp prepare` with the run's recipe to have it stored again.")
