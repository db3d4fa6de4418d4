"""Tokenizers as rayapp keeps them: a Hugging Face folder beside the shards, named by its content."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from pydantic import ConfigDict, TypeAdapter, with_config

from rayapp import storage
from rayapp.data.adapter_folders import find_file, tokenizer_location
from rayapp.data.read.columnar import texts_in
from rayapp.data.read.fingerprints import unchanged
from rayapp.data.read.formats import BadRecord
from rayapp.data.read.pieces import Piece
from rayapp.data.read.reader import ReadOptions, Span, SpanReader
from rayapp.data.read.sentences import sentences_in
from rayapp.errors import Damaged, UserError, brief, causes
from rayapp.recipe.model import NULL_TOKENIZER
from rayapp.recipe.section import suggestion

END_OF_TEXT = "<|endoftext|>"
TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
"""Where many vision models keep their chat template. AutoTokenizer does not look there."""
# In tokenizer_config.json, so that an exported model is prompted as it was trained.
_SPECIAL_TOKENS_KEY = "rayapp_special_tokens"
_NOTE_FORMAT = 2
_SAMPLE_CHARS = 32 << 20
_SAMPLE_PIECES = 32


@dataclass(frozen=True)
class Chat:
    template: str
    variables: str
    """JSON: the named special tokens, and the template's arguments."""
    end_of_turn: str | None
    """The end of turn that the user stated, if any."""
    opening: str
    """Put before a conversation that does not begin with it."""
    stop_ids: tuple[int, ...]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class StoredTokenizer:
    folder: str
    """Relative to the folder of shards."""
    fingerprint: str
    """A hash of all that decides the ids."""
    vocab_size: int
    prefix_ids: tuple[int, ...]
    """Put before each document, as the tokenizer's own template does."""
    end_id: int
    bos_id: int | None
    standalone: bool
    """Whether tokenizer.json alone gives the ids; if not, they take transformers."""
    trust_remote_code: bool = False
    chat: Chat | None = None
    pad_id: int | None = None
    markers: tuple[tuple[str, int], ...] = ()
    """Tokens that were added for perturbed languages, and their ids."""
    decimal: bool = False
    """Whether it is the null tokenizer."""
    special_tokens: tuple[str, ...] = ()
    """The special tokens that stay tokens where a record or a prompt spells them."""

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.chat.stop_ids if self.chat else (self.end_id,)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "StoredTokenizer":
        return TypeAdapter(cls).validate_python(content)


def load_pretrained(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    location = tokenizer_location(name)
    try:
        folder = storage.local_copy(location, weights=False)
        # Without a model type, transformers keeps the class. With `qwen2`, it would split any text as Qwen does.
        untyped = {"config": PreTrainedConfig()} if _has_reliable_class(location) else {}
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **untyped)
        if not tokenizer.chat_template and (uri := find_file(location, PROCESSOR_TEMPLATE_FILE)):
            tokenizer.chat_template = storage.read_json(uri).get("chat_template")
        return tokenizer
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise UserError(f"Cannot load the tokenizer {name}: {explain_load_failure(error)}") from None


def _has_reliable_class(location: str) -> bool:
    """Many published tokenizers name a wrong class. Trained ones name the plain one, and transformers 5 the one it used."""
    uri = find_file(location, "tokenizer_config.json")
    settings = storage.read_json(uri) if uri else {}
    return "backend" in settings or settings.get("tokenizer_class") == "PreTrainedTokenizerFast"


def explain_load_failure(error: Exception) -> str:
    if any(type(cause).__name__ == "GatedRepoError" for cause in causes(error)):
        return "it is gated. Accept its terms on the hub, and set HF_TOKEN to a token of that account."
    if "trust_remote_code" in str(error):
        return "it comes with code of its own. If you trust that code, set model.trust_remote_code=true."
    return brief(error)


def store_pretrained(name: str, trust_remote_code: bool, tokens_folder: str) -> StoredTokenizer:
    if name.startswith(NULL_TOKENIZER):
        return _store_null(int(name.removeprefix(NULL_TOKENIZER)), tokens_folder)
    tokenizer = load_pretrained(name, trust_remote_code)
    end_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    bare, wrapped = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    if not bare:  # Given a model's folder without tokenizer files, transformers makes an empty one.
        raise UserError(f"{name} holds no tokenizer. Name one with the recipe's 'tokenizer' key.")
    if end_id is None:
        raise UserError(f"The tokenizer {name} has no end-of-text token to put between documents.")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        settings_file = Path(folder, "tokenizer_config.json")
        settings = json.loads(settings_file.read_bytes())
        for how_it_was_loaded in ("is_local", "local_files_only"):
            settings.pop(how_it_was_loaded, None)
        settings_file.write_text(json.dumps(settings, indent=2, sort_keys=True))
        described = StoredTokenizer(
            folder="",
            fingerprint="",
            vocab_size=max(tokenizer.get_vocab().values()) + 1,
            prefix_ids=tuple(wrapped[: wrapped.index(bare[0])]),
            end_id=end_id,
            bos_id=tokenizer.bos_token_id,
            standalone=tokenizer.is_fast and "auto_map" not in settings,
            trust_remote_code=trust_remote_code,
            pad_id=tokenizer.pad_token_id,
            special_tokens=tuple(settings.get(_SPECIAL_TOKENS_KEY, ())),
        )
        return _store(described, folder, tokens_folder)


def _store_null(end_id: int, tokens_folder: str) -> StoredTokenizer:
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {str(number): number for number in range(end_id + 1)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, str(end_id)))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return replace(_store_own(tokenizer, str(end_id), tokens_folder), decimal=True)


def with_markers(stored: StoredTokenizer, markers: list[str], tokens_folder: str) -> StoredTokenizer:
    """Add marker tokens. They take the next free ids, and swallow the space before them."""
    if not markers:
        return stored
    if stored.decimal or not stored.standalone:
        raise UserError("Markers can be added only to a tokenizer of text that has a tokenizer.json.")
    from tokenizers import AddedToken, Tokenizer

    with _copy_of(stored, tokens_folder) as folder:
        tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for marker in markers:
            if marker not in added and tokenizer.token_to_id(marker) is not None:
                cause = f"The marker {marker!r} is an ordinary token of this tokenizer"
                raise UserError(f"{cause}. Choose another.")
        tokenizer.add_tokens([AddedToken(marker, lstrip=True, normalized=False) for marker in markers])
        tokenizer.save(f"{folder}/tokenizer.json")
        vocabulary = tokenizer.get_vocab()
        ids = tuple((marker, vocabulary[marker]) for marker in markers)
        size = max(stored.vocab_size, *(number + 1 for _, number in ids))
        return _store(replace(stored, vocab_size=size, markers=ids), folder, tokens_folder)


def with_special_tokens(stored: StoredTokenizer, names: Sequence[str], tokens_folder: str) -> StoredTokenizer:
    """Encode these special tokens as tokens wherever a text spells them. The vocabulary stays as it is."""
    if set(names) <= set(stored.special_tokens):
        return stored
    with _copy_of(stored, tokens_folder) as folder:
        if stored.standalone:
            listed = json.loads(Path(folder, "tokenizer.json").read_bytes())["added_tokens"]
            added = [token["content"] for token in listed]
        else:
            added = list(load_pretrained(folder, stored.trust_remote_code).get_added_vocab())
        if unknown := [name for name in names if name not in added]:
            some = ", ".join(added[:12]) + " and more" * (len(added) > 12) or "none"
            raise UserError(
                f"data.special_tokens: {unknown[0]!r:.60} is not a special token of this tokenizer, which has "
                f"{some}. No token is added to the vocabulary, so remove it.{suggestion(unknown[0][:60], added)}"
            )
        kept, file = tuple(sorted({*stored.special_tokens, *names})), Path(folder, "tokenizer_config.json")
        settings = json.loads(file.read_bytes()) | {_SPECIAL_TOKENS_KEY: kept}
        file.write_text(json.dumps(settings, indent=2, sort_keys=True))
        return _store(replace(stored, special_tokens=kept), folder, tokens_folder)


@contextmanager
def _copy_of(stored: StoredTokenizer, tokens_folder: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        original = storage.local_copy(storage.join(tokens_folder, stored.folder))
        yield shutil.copytree(original, folder, dirs_exist_ok=True)


def store_trained(sources: list[list[Piece]], vocab_size: int, tokens_folder: str) -> StoredTokenizer:
    """A byte-level BPE, trained once on an even sample of the sources, whatever their weights."""
    key = storage.digest(vocab_size, [[piece.fingerprint for piece in pieces] for pieces in sources])
    note = storage.join(tokens_folder, "tokenizers", f"trained-{key}.json")
    with suppress(FileNotFoundError, Damaged):  # Otherwise it is trained again, to the same result.
        stored = StoredTokenizer.from_json(storage.read_checked_json(note, _NOTE_FORMAT)["tokenizer"])
        if is_intact(stored.folder, tokens_folder):
            return stored

    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    share = _SAMPLE_CHARS // len(sources)
    tokenizer.train_from_iterator([text for pieces in sources for text in _sample(pieces, share)], trainer)
    stored = _store_own(tokenizer, END_OF_TEXT, tokens_folder)
    storage.write_checked_json(note, {"format": _NOTE_FORMAT, "tokenizer": asdict(stored)})
    return stored


def _store_own(tokenizer: Any, end: str, tokens_folder: str) -> StoredTokenizer:
    end_id = tokenizer.token_to_id(end)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": end, "eos_token": end}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
        described = StoredTokenizer("", "", tokenizer.get_vocab_size(), (), end_id, end_id, standalone=True)
        return _store(described, folder, tokens_folder)


def _sample(pieces: list[Piece], chars: int) -> Iterator[str]:
    chosen = pieces[:: -(-len(pieces) // _SAMPLE_PIECES)]
    allowance = 0
    for piece in chosen:
        allowance += chars // len(chosen)
        with unchanged(piece):
            for record in (record for span in piece.spans for record in _texts(span, piece.reading)):
                if not isinstance(record, BadRecord):
                    # The trainer's time grows with the square of an unbroken word's length.
                    text = "\n".join(texts_in(record[1]))[:allowance].encode(errors="replace").decode()
                    yield from (text[start : start + 4096] for start in range(0, len(text), 4096))
                    if (allowance := allowance - len(text)) <= 0:
                        break


def _texts(span: Span, reading: ReadOptions) -> SpanReader:
    def untagged(record: Any) -> list[str]:
        return [one.text for one in sentences_in(record, reading.column, True, needs_tags=False)]

    return SpanReader(span, reading, untagged if reading.perturbation else None)


def _store(tokenizer: StoredTokenizer, local: str, tokens_folder: str) -> StoredTokenizer:
    """Upload the files in `local`, and fill in the tokenizer's folder and fingerprint from their content."""
    files = {file.name: xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in Path(local).glob("*.*")}
    folder = f"tokenizers/{storage.digest(files)}"
    if not is_intact(folder, tokens_folder):
        storage.upload_folder(local, storage.join(tokens_folder, folder))
    rules = files["tokenizer.json"] if tokenizer.standalone else files
    fingerprint = storage.digest(rules, tokenizer.prefix_ids, tokenizer.end_id, *tokenizer.special_tokens)
    return replace(tokenizer, folder=folder, fingerprint=fingerprint)


def is_intact(folder: str, tokens_folder: str) -> bool:
    """Whether a stored tokenizer's files are those that its folder, below `tokens_folder`, is named for."""
    uri = storage.join(tokens_folder, folder)
    names = [name for name in storage.file_sizes(uri) if "." in name and not name.startswith(".")]
    files = {name: storage.file_checksum(storage.join(uri, name)) for name in names}
    return storage.digest(files) == folder.rpartition("/")[2]


def require_intact(tokenizer: StoredTokenizer, tokens_folder: str) -> None:
    if not is_intact(tokenizer.folder, tokens_folder):
        uri = storage.join(tokens_folder, tokenizer.folder)
        cause = "its files are not those that it was named for" if storage.list_names(uri) else ""
        raise Damaged(uri, cause, "Run `rayapp prepare` with the run's recipe to have it stored again.")
