"""One trained model of a study: its sample of test sentences, and a scoring task for each checkpoint."""

import numpy as np

from rayapp import storage
from rayapp.data.tokenize.encoders import reference
from rayapp.languages.held_out import TestSet
from rayapp.languages.scoring import ScoredSequence, ScoringTask, with_and_without_marker
from rayapp.pipeline.inputs import with_located_model
from rayapp.runs.folder import RunFolder

MARKER, NO_MARKER = "marker", "no marker"


class TrainedModel:
    def __init__(self, language: str, run: RunFolder, tests: dict[str, TestSet], per_file: int) -> None:
        """`tests` are by language, and `per_file` sentences are drawn from each of their files."""
        frozen, own = run.frozen(), tests[language]
        recipe, tokenizer = with_located_model(frozen.recipe), frozen.corpus.tokenizer
        length = recipe.data.sequence_length  # The model knows no later position.
        self.language, self.seed, self.position_embeddings = (
            language,
            recipe.seed,
            recipe.model.position_embeddings,
        )
        self.decode, self.hop_markers = reference(tokenizer, run.tokens_folder).decode, own.hop_markers
        self.samples = {name: test.sample(self.seed, per_file) for name, test in tests.items()}
        self.hop_sample = own.sample(self.seed, per_file, longest=length - 2) if own.hop_markers else []

        scored = {
            name: [ScoredSequence(one[:length], 1) for one in some] for name, some in self.samples.items()
        }
        if pairs := [
            with_and_without_marker(one, own.hop_markers, tokenizer.end_id) for one in self.hop_sample
        ]:
            scored[MARKER], scored[NO_MARKER] = map(list, zip(*pairs, strict=True))
        key = storage.digest(
            {name: [np.append(*one).tolist() for one in some] for name, some in scored.items()}
        )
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
