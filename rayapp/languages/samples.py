"""The sentences that a study's models are scored on."""

from collections import defaultdict

import numpy as np

from rayapp import storage
from rayapp.data.languages.rules import language
from rayapp.data.shards import shard_file
from rayapp.data.shards.corpus import Shard, TokenStream, read_tokens
from rayapp.data.tokenize.tokenizer import StoredTokenizer

Sentences = list[np.ndarray]


class TestSet:
    """One language's affected sentences, by file in the order of their names."""

    def __init__(
        self, name: str, listed: list[Shard], documents: range, tokenizer: StoredTokenizer, tokens_folder: str
    ) -> None:
        """`documents` are counted through all the shards."""
        spoken, ids = language(name), dict(tokenizer.markers)
        self.hop_markers = [] if spoken.rule else [ids[marker] for marker in spoken.markers]
        by_file: dict[str, Sentences] = defaultdict(list)
        first = 0
        for shard in listed:
            own = range(shard.documents)[max(0, documents.start - first) : max(0, documents.stop - first)]
            first += shard.documents
            for file, sentence in _read(shard, own, tokenizer, tokens_folder) if own else ():
                if spoken.rule or not set(self.hop_markers).isdisjoint(sentence.tolist()):
                    by_file[file].append(sentence)
        self._files = [by_file[file] for file in sorted(by_file, key=lambda file: file.rpartition("/")[2])]

    def __bool__(self) -> bool:
        return bool(self._files)

    def sample(self, seed: int, each: int, longest: float = np.inf) -> Sentences:
        generator = np.random.default_rng(seed)
        sample: Sentences = []
        for sentences in self._files:
            fitting = [one for one in sentences if len(one) <= longest]
            chosen = generator.choice(len(fitting), each, replace=False) if len(fitting) >= each else None
            sample += fitting if chosen is None else [fitting[place] for place in chosen]
        return sample


def _read(
    shard: Shard, own: range, tokenizer: StoredTokenizer, tokens_folder: str
) -> list[tuple[str, np.ndarray]]:
    table = shard_file.read_documents(storage.join(tokens_folder, shard_file.shard_name(shard.id)))
    edges = np.append(table["start"].astype(np.int64), shard.tokens)[own.start : own.stop + 1]
    slices = list(TokenStream([shard]).slices(int(edges[0]), int(edges[-1])))
    sentences = np.split(read_tokens(slices, tokenizer, tokens_folder), edges[1:-1] - edges[0])
    files = table["file"][own.start : own.stop].tolist()
    return [
        (shard.files[file], one[len(tokenizer.prefix_ids) : -1])
        for file, one in zip(files, sentences, strict=True)
    ]
