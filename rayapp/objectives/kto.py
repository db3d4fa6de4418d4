"""Kahneman-Tversky optimization (Ethayarajh et al., 2024): each reply is desirable or not. R: rows."""

import numpy as np
import torch
from torch import Tensor

from rayapp.data.order.batches import BatchReader
from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.data.shards.corpus import Rows
from rayapp.data.shards.sequences import TokenSequence
from rayapp.objectives.base import PAIR_METRICS, MicroBatching, StepPlan
from rayapp.objectives.reference import ScoreCache, Scorer
from rayapp.objectives.sequences import SequenceObjective
from rayapp.recipe import Recipe, objective_settings


class Kto(SequenceObjective):
    METRICS = (*PAIR_METRICS, "kl")
    _settings: objective_settings.Kto

    def prepare(self, recipe: Recipe, reader: BatchReader) -> None:
        self._length = recipe.data.sequence_length

    def use_reference(self, reference: Scorer, sources: dict[str, Rows]) -> None:
        self.reference, self._cache = reference, ScoreCache(reference, sources, sides=1)
        self.extra_state |= self._cache.tensors

    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        baseline = self._baseline(batch, micro_batching)
        scored = self._cache.attach(batch.rows, micro_batching)
        rows = [row.with_metadata(baseline=baseline) for row in scored]
        return StepPlan(self.parts(batch.first_row, rows, micro_batching), len(rows), batch.tokens)

    def forward(self, part: ExampleBatch) -> Tensor:
        settings = self._settings
        reference_R, baseline_R, label_R = (
            self.tensor([row.metadata[key] for row in part.rows]).flatten()
            for key in ("reference", "baseline", "label")
        )
        log_ratio_R, desirable_R = self.log_probs(part.sequences) - reference_R, label_R > 0
        margin_R = (log_ratio_R - baseline_R) * torch.where(desirable_R, 1, -1)
        reward_R = settings.beta * log_ratio_R.detach()
        labels_R = np.array([row.metadata["label"] for row in part.rows]) > 0
        self.metrics.add(
            accuracy=margin_R > 0,
            # Found on the host: selecting by a mask would make a GPU wait.
            chosen_reward=reward_R[self._on_device(np.flatnonzero(labels_R))],
            rejected_reward=reward_R[self._on_device(np.flatnonzero(~labels_R))],
            kl=baseline_R,
        )
        weight_R = torch.where(desirable_R, settings.desirable_weight, settings.undesirable_weight)
        loss_R = weight_R * torch.sigmoid(-settings.beta * margin_R)
        self._add_row_losses(part, loss_R)
        return loss_R.sum()

    def _baseline(self, batch: ExampleBatch, micro_batching: MicroBatching) -> float:
        """KTO's KL estimate: the mean log-ratio on each prompt paired with the previous row's reply."""
        own = batch.sequences
        lasts = micro_batching.workers.gather((batch.first_row, own[-1:]))
        earlier = [one for first, last in lasts if first < batch.first_row for one in last]
        before = (earlier or [one for _, last in lasts for one in last])[-1:]
        rows = [
            ExampleRow([self._mismatched(one, other)]) for one, other in zip(own, before + own, strict=False)
        ]
        policy, reference = (
            np.sum(one.log_probs(rows, micro_batching)) for one in (Scorer(self), self.reference)
        )
        total, count = micro_batching.workers.sum([float(policy - reference), len(rows)])
        return max(0.0, total / max(count, 1))

    def _mismatched(self, prompt_of: TokenSequence, reply_of: TokenSequence) -> TokenSequence:
        prompt, reply = slice(prompt_of.prompt_length), slice(reply_of.prompt_length, None)
        return TokenSequence(
            np.concatenate([prompt_of.ids[prompt], reply_of.ids[reply]]),
            np.concatenate([prompt_of.trained[prompt], reply_of.trained[reply]]),
        ).until(self._length)
