"""Small corpora that every Python can make, so that the demos download no data."""

import itertools
import json
import platform
import random
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from rayapp import storage
from rayapp.errors import UserError

PREFIX = "demo:"
_PAGE_CHARS = 600
_HELD_OUT_EVERY = 10


def write_corpus(path: str, storage_root: str) -> str:
    """Save a built-in corpus as JSONL where every node can read it, and return its URI."""
    name = path.removeprefix(PREFIX)
    corpora = {
        "docs": _documentation,
        "code": _library_source,
        "sums": _sums,
        "crawl": _crawl,
        "clean": _clean,
    }
    if name not in corpora:
        known = "demo:docs, demo:code, demo:sums, demo:crawl, demo:clean and demo:mock"
        raise UserError(f"There is no {path}. The built-in corpora are {known}.")
    uri = storage.join(storage_root, "tokens", "demo", f"python-{platform.python_version()}-{name}.jsonl")
    content = "".join(json.dumps(record) + "\n" for record in corpora[name]()).encode()
    if not storage.exists(uri) or storage.read_bytes(uri) != content:
        storage.write_bytes(uri, content)
    return uri


def _library_source() -> Iterator[dict[str, str]]:
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield {"text": module.read_text(encoding="utf-8")}


def _documentation() -> Iterator[dict[str, str]]:
    from pydoc_data.topics import topics

    return ({"text": text} for text in dict.fromkeys(topics.values()))


def _sums() -> Iterator[dict[str, str]]:
    """Each pair of numbers once, so that no held-out sum is trained on the other way round."""
    for small, large in itertools.combinations_with_replacement(range(1, 21), 2):
        yield {"question": f"What is {large} + {small}?", "answer": str(large + small)}


def _pages() -> list[str]:
    """The documentation's paragraphs, each once, in pages."""
    paragraphs = (" ".join(one.split()) for topic in _documentation() for one in topic["text"].split("\n\n"))
    pages = [""]
    for paragraph in dict.fromkeys(one for one in paragraphs if re.search("[a-z]", one)):
        pages += [""] * (len(pages[-1]) >= _PAGE_CHARS)
        pages[-1] += f"{paragraph}\n"
    return pages


def _clean() -> Iterator[dict[str, str]]:
    return ({"text": text} for text in _pages()[::_HELD_OUT_EVERY])


def _crawl() -> Iterator[dict[str, str]]:
    return with_junk([text for number, text in enumerate(_pages()) if number % _HELD_OUT_EVERY])


def with_junk(texts: Sequence[str]) -> Iterator[dict[str, str]]:
    """Real texts among as many near copies of a few, and twice as many pages of junk. `kind` says which each is."""
    rng = random.Random(0)
    popular = texts[:: max(1, len(texts) // 10)]
    for number, text in enumerate(texts):
        words = text.split()
        phrase, share = " ".join(rng.choices(words, k=4)), rng.uniform(0.35, 0.95)
        listing = (
            str(rng.randrange(10**4)) if rng.random() < share else word
            for word in rng.sample(words, len(words))
        )
        yield {"text": text, "kind": "real"}
        yield {"text": f"{rng.choice(popular)} Page {number}.", "kind": "copy"}
        yield {"text": " ".join([f"Buy the best of {phrase}!"] * (len(words) // 8)), "kind": "spam"}
        yield {"text": " ".join(listing), "kind": "listing"}
