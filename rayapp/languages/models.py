"""The test sentences of a study, and for each trained model its sample of them and its scoring tasks."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rayapp import storage
from rayapp.data.languages.rules import language as language_named
from rayapp.data.shards import shard_file
from rayapp.data.shards.corpus import Shard, TokenStream, read_tokens
from rayapp.data.tokenize.encoders import reference
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.languages.scoring import ScoredSequence, ScoringTask, with_and_without_marker
from rayapp.pipeline.locating import with_located_model
from rayapp.runs.folder import RunFolder

Sentences = list[np.ndarray]
MARKER, NO_MARKER = "marker", "no marker"


class TestSet:
    """The sentences that a language's rule affects, grouped by file, in the order of the files' names."""

    def __init__(
        self, name: str, listed: list[Shard], documents: range, tokenizer: StoredTokenizer, tokens_folder: str
    ) -> None:
        """`documents` selects sentences by their index across all the shards."""
        chosen_language, ids = language_named(name), dict(tokenizer.markers)
        self.hop_markers = [] if chosen_language.rule else [ids[marker] for marker in chosen_language.markers]
        by_file: dict[str, Sentences] = defaultdict(list)
        first = 0
        for shard in listed:
            own = range(shard.documents)[max(0, documents.start - first) : max(0, documents.stop - first)]
            first += shard.documents
            for file, sentence in _read(shard, own, tokenizer, tokens_folder) if own else ():
                if chosen_language.rule or not set(self.hop_markers).isdisjoint(sentence.tolist()):
                    by_file[file].append(sentence)
        self._files = [by_file[file] for file in sorted(by_file, key=lambda file: file.rpartition("/")[2])]

    def __bool__(self) -> bool:
        return bool(self._files)

    def sample(self, seed: int, each: int, longest: float = np.inf) -> Sentences:
        """Draws `each` sentences from every file, or takes all of a file that has fewer."""
        generator = np.random.default_rng(seed)
        sample: Sentences = []
        for sentences in self._files:
            fitting = [one for one in sentences if len(one) <= longest]
            chosen = generator.choice(len(fitting), each, replace=False) if len(fitting) >= each else None
            sample += fitting if chosen is None else [fitting[place] for place in chosen]
        return sample


def _read(
    shard: Shard, own: range, tokenizer: StoredTokenizer, folder: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the file and the tokens of these documents, without the tokenizer's prefix and end."""
    table = shard_file.read_documents(storage.join(folder, shard_file.shard_name(shard.id)))
    edges = np.append(table["start"].astype(np.int64), shard.tokens)[own.start : own.stop + 1]
    slices = list(TokenStream([shard]).slices(int(edges[0]), int(edges[-1])))
    sentences = np.split(read_tokens(slices, tokenizer, folder), edges[1:-1] - edges[0])
    for file, tokens in zip(table["file"][own.start : own.stop].tolist(), sentences, strict=True):
        yield shard.files[file], tokens[len(tokenizer.prefix_ids) : -1]


class TrainedModel:
    def __init__(self, language: str, run: RunFolder, tests: dict[str, TestSet], per_file: int) -> None:
        """`tests` are by language, and `per_file` sentences are drawn from each of their files."""
        frozen, own = run.frozen(), tests[language]
        recipe, tokenizer = with_located_model(frozen.recipe, run), frozen.corpus.tokenizer
        length = recipe.data.sequence_length  # The model knows no later position.
        self.language, self.seed = language, recipe.seed
        self.position_embeddings = recipe.model.position_embeddings
        self.decode, self.hop_markers = reference(tokenizer, run.tokens_folder).decode, own.hop_markers
        self.samples = {name: test.sample(self.seed, per_file) for name, test in tests.items()}
        self.hop_sample = own.sample(self.seed, per_file, longest=length - 2) if own.hop_markers else []

        scored = {
            name: [ScoredSequence(one[:length], 1) for one in some] for name, some in self.samples.items()
        }
        if self.hop_sample:
            pairs = (
                with_and_without_marker(one, own.hop_markers, tokenizer.end_id) for one in self.hop_sample
            )
            scored[MARKER], scored[NO_MARKER] = map(list, zip(*pairs, strict=True))
        contents = {name: [np.append(*one).tolist() for one in some] for name, some in scored.items()}
        key = storage.digest(contents)
        saved, every = run.checkpoints(), recipe.train.checkpoint_every or 1
        steps = saved.steps()
        self.tasks = [
            ScoringTask(
                recipe, tokenizer, checkpoint, scored, run.path("sentence-losses", f"{step}-{key}.json")
            )
            for step in steps
            # A stop or the clock also saves checkpoints, at steps that other runs lack.
            if (step % every == 0 or step == steps[-1]) and (checkpoint := saved.at(step))
        ]
