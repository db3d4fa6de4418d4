"""One trained model of a study, and what its checkpoints are asked."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rayapp import storage
from rayapp.data.shards.corpus import Corpus
from rayapp.data.tokenize.encoders import reference
from rayapp.languages.samples import Sentences, TestSet
from rayapp.languages.scoring import Probe, Scoring, hop_probes
from rayapp.recipe import Recipe
from rayapp.recipe.languages import Study
from rayapp.runs.folder import RunFolder

MARKER, NO_MARKER = "marker", "no marker"


@dataclass(frozen=True)
class Model:
    language: str
    position_embeddings: bool
    seed: int
    samples: dict[str, Sentences]
    """For the perplexity, by test language."""
    hop_sample: Sentences
    hop_markers: list[int]
    scorings: list[Scoring]
    decode: Callable[[list[int]], str]

    @classmethod
    def of(
        cls,
        language: str,
        position_embeddings: bool,
        seed: int,
        run: RunFolder,
        recipe: Recipe,
        corpus: Corpus,
        tests: dict[str, TestSet],
        settings: Study,
    ) -> "Model":
        tokenizer, each, own = corpus.tokenizer, settings.test_sentences, tests[language]
        length = recipe.data.sequence_length  # A model knows no later position.
        samples = {name: test.sample(seed, each) for name, test in tests.items()}
        probes = {name: [Probe(one[:length], 1) for one in sample] for name, sample in samples.items()}
        hop_sample = own.sample(seed, each, longest=length - 2) if own.hop_markers else []
        if pairs := [hop_probes(one, own.hop_markers, tokenizer.end_id) for one in hop_sample]:
            probes[MARKER], probes[NO_MARKER] = map(list, zip(*pairs, strict=True))
        asked = storage.digest(
            {name: [np.append(*one).tolist() for one in some] for name, some in probes.items()}
        )
        saved, every = run.checkpoints(), recipe.train.checkpoint_every or 1
        steps = saved.steps()  # A stop or the clock saves at steps that other runs lack.
        scorings = [
            Scoring(
                recipe, tokenizer, checkpoint, probes, run.path("sentence-losses", f"{step}-{asked}.json")
            )
            for step in steps
            if (step % every == 0 or step == steps[-1]) and (checkpoint := saved.at(step))
        ]
        decode = reference(tokenizer, run.tokens_folder).decode
        return cls(
            language, position_embeddings, seed, samples, hop_sample, own.hop_markers, scorings, decode
        )
