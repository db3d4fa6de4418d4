"""Knowledge distillation (Hinton et al., 2015), optionally on the student's own samples (Agarwal et al., 2024).

N: trained tokens.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.data.order.batches import BatchReader
from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.data.permutation import key_of
from rayapp.data.shards.sequences import TokenSequence
from rayapp.errors import UserError
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.models.build import stop_ids
from rayapp.objectives.base import MetricAccumulator, MicroBatching, StepPlan
from rayapp.objectives.divergence import distillation_loss
from rayapp.objectives.grpo import CACHED_PER_TRAINED_TOKEN
from rayapp.objectives.sequences import SequenceObjective, unpacked
from rayapp.objectives.teacher import Teacher
from rayapp.recipe import Recipe, objective_settings
from rayapp.recipe.data import Resets


class Distill(SequenceObjective):
    """The step's loss is the mean over its trained tokens. A validation's is the cross-entropy, as in pretraining."""

    _settings: objective_settings.Distill
    _teacher: Teacher

    def __init__(self, model: Any, dtype: torch.dtype, settings: objective_settings.Distill) -> None:
        super().__init__(model, dtype, settings)
        self.metrics = MetricAccumulator(["divergence", "cross_entropy", "completion_tokens", "finished"])

    def use_teacher(self, teacher: Teacher) -> None:
        """Call it once both models are checked."""
        for key, one in (("model", self), ("train.distill.teacher", teacher)):
            if one.head is None:
                raise UserError(
                    f"{key}: the logits of {type(one.model).__name__} are more than a linear layer with a scale "
                    "and a cap, so distillation cannot compute them in chunks."
                )
        vars(self)["_teacher"] = teacher  # As a submodule it would be trained, saved and exported.
        # Both run the same micro-batches, which must suit the stricter.
        self.packs, self.unbatched = self.packs and teacher.packs, self.unbatched or teacher.unbatched

    def prepare(self, recipe: Recipe, reader: BatchReader) -> None:
        self._seed, self._length, tokenizer = recipe.seed, recipe.data.sequence_length, reader.tokenizer
        known = min(tokenizer.vocab_size, self._teacher.model.config.get_text_config().vocab_size)
        self._sampling = Sampling(stop_ids(self.model, tokenizer.stop_ids), known, self._settings.temperature)

    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        if step and self._settings.on_policy:
            rows = self._with_samples(batch, step, micro_batching)
        else:
            rows = unpacked(batch.rows)
        own = ExampleBatch(batch.first_row, rows)
        trained = sum(int(sequence.trained.sum()) for sequence in own.sequences)
        return StepPlan(self.parts(batch.first_row, rows, micro_batching), trained, own.tokens)

    def forward(self, part: ExampleBatch) -> Tensor:
        assert self.head
        settings, sequences = self._settings, part.sequences
        # The teacher goes first, while the student holds no activations.
        predictions, layout = self._teacher.predict(sequences), self.lay_out(sequences)
        _, hidden_NH, targets_N, _ = self._before_targets(layout.inputs, layout.trained_N)
        # A sampled token is no label: its cross-entropy would only teach the student what it does already.
        counts = np.array([one.trained.sum() for one in sequences], np.int64)
        is_data_N = np.repeat(np.array(["sampled" not in row.metadata for row in part.rows], bool), counts)
        weights_N = self._on_device(is_data_N) * settings.cross_entropy_weight
        found = distillation_loss(self.head, hidden_NH, predictions, targets_N, weights_N, settings)
        of_data = found.cross_entropies_N[self._on_device(np.flatnonzero(is_data_N))]
        self.metrics.add(divergence=found.divergences_N, cross_entropy=of_data)
        self._add_token_losses(part, found.losses_N)
        return found.total if self.training else found.cross_entropies_N.sum()

    def sample(self, requests: list[Request], micro_batching: MicroBatching) -> list[np.ndarray]:
        workers = micro_batching.workers
        longest = max((len(one.prompt) for one in requests), default=1)
        cached = CACHED_PER_TRAINED_TOKEN * micro_batching.tokens // self._length
        at_once = max(1, min(cached, 4 * micro_batching.tokens // longest))
        any_worker = (lambda going: workers.sum([going])[0] > 0) if workers.shards_weights else bool
        generate = functools.partial(self._generator.generate, batch_size=at_once, any_worker=any_worker)
        with self.autocast(cache=True):
            return self.infer(functools.partial(generate, requests, self._sampling))

    def _with_samples(
        self, batch: ExampleBatch, step: int, micro_batching: MicroBatching
    ) -> list[ExampleRow]:
        """A row for each example, some with the student's reply. Chance depends only on seed, step and place."""
        settings, rows, requests = self._settings, unpacked(batch.rows), {}
        places = [
            (at, n) for at, row in enumerate(batch.rows, batch.first_row) for n in range(len(row.sequences))
        ]
        for index, (row, place) in enumerate(zip(rows, places, strict=True)):
            coin, key = (key_of(self._seed, step, purpose, *place) for purpose in ("on_policy", "samples"))
            if row.sequences[0].trained.any() and np.random.default_rng(coin).random() < settings.on_policy:
                prompt = _prompt_of(row.sequences[0])
                requests[index] = Request(
                    prompt, min(settings.max_new_tokens, self._length - len(prompt)), key
                )
        order = sorted(requests, key=lambda index: len(requests[index].prompt))
        completions = self.sample([requests[index] for index in order], micro_batching)
        for index, ids in zip(order, completions, strict=True):
            sequence = TokenSequence.continuing(requests[index].prompt, ids)
            rows[index] = replace(rows[index], sequences=[sequence], metadata={"sampled": True})
        self.metrics.add(
            completion_tokens=list(map(len, completions)),
            finished=[ids[-1] in self._sampling.stop_ids for ids in completions],
        )
        return rows

    def _check_model(self, resets: Resets, segments: bool) -> None:
        super()._check_model(resets, segments)
        if self._settings.on_policy:
            self._generator = Generator(self.model)
            _ = self._generator.padded_columns  # Probed now, by all workers together.


def _prompt_of(sequence: TokenSequence) -> np.ndarray:
    """All before the last reply. Of plain text, which is trained from its second token on, the first half."""
    start = np.flatnonzero(np.diff(sequence.trained.astype(int)) == 1)[-1] + 1
    return sequence.ids[: start if start > 1 else len(sequence) // 2]
