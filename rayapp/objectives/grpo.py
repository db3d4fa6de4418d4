"""Group relative policy optimization (Shao et al., 2024), with one update on each step's samples.

P: prompts, G: completions of each, N: their tokens.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.data.order.batches import BatchReader
from rayapp.data.order.example_batches import ExampleBatch, ExampleRow
from rayapp.data.permutation import key_of
from rayapp.data.shards.sequences import TokenSequence
from rayapp.data.tokenize.chat_encoding import chat_encoder
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.models.build import stop_ids
from rayapp.objectives.base import MetricAccumulator, MicroBatching, StepPlan
from rayapp.objectives.group_scores import GroupScorer, advantages_of
from rayapp.objectives.reward_functions import Completion, Rewards
from rayapp.objectives.sequences import SequenceObjective
from rayapp.recipe import Recipe, objective_settings
from rayapp.recipe.data import Resets

# The KV cache holds this many tokens for each token of a micro-batch.
CACHED_PER_TRAINED_TOKEN = 16


class Grpo(SequenceObjective):
    _settings: objective_settings.Grpo

    def __init__(self, model: Any, dtype: torch.dtype, settings: objective_settings.Grpo) -> None:
        super().__init__(model, dtype, settings)
        own = [*GroupScorer.METRICS, "completion_tokens", "finished", "kl"]
        self.metrics = MetricAccumulator([*own, *(f"reward/{name}" for name in settings.rewards)])

    def prepare(self, recipe: Recipe, reader: BatchReader) -> None:
        self._seed, tokenizer = recipe.seed, reader.tokenizer
        self._encoder = chat_encoder(tokenizer, reader.tokens_folder)
        stops = stop_ids(self.model, tokenizer.stop_ids)
        self._sampling = Sampling(stops, tokenizer.vocab_size, self._settings.temperature)
        rewards = Rewards(
            self._settings.rewards, self.model.device, self._dtype, recipe.model.trust_remote_code
        )
        self._scorer = GroupScorer(rewards, self.metrics, self.note)

    def plan(self, batch: ExampleBatch, step: int | None, micro_batching: MicroBatching) -> StepPlan:
        """Validation draws one completion for each prompt, and its loss is minus the reward."""
        size = self._settings.group_size if step else 1
        prompts, groups = batch.sequences, self.sample(batch, step, size, micro_batching)
        completions = [
            Completion(self._text(ids, row), row.metadata, ids.tolist())
            for row, group in zip(batch.rows, groups, strict=True)
            for ids in group
        ]
        rewards_PG = self._scorer.score(completions, size, step, micro_batching.workers)
        lengths = [len(ids) for group in groups for ids in group]
        finished = [ids[-1] in self._sampling.stop_ids for group in groups for ids in group]
        self.metrics.add(completion_tokens=lengths, finished=finished)
        if not step:
            return StepPlan([], int(np.isfinite(rewards_PG).sum()), 0, loss=-float(np.nansum(rewards_PG)))
        self.samples, every = [], self._settings.log_every
        if every and (step == 1 or step % every == 0):  # The step's first group, whichever worker has it.
            decode = self._encoder.reference.decode
            own = [
                {"prompt": decode(prompts[0].ids.tolist()), "completion": one.text}
                | ({} if np.isnan(reward) else {"reward": reward})
                for one, reward in zip(completions[:size], rewards_PG[:1].ravel().tolist(), strict=True)
            ]
            self.samples = next(filter(None, micro_batching.workers.gather(own)), [])

        advantages_PG, _ = advantages_of(rewards_PG)
        rows = [
            ExampleRow([TokenSequence.continuing(prompt.ids, ids)], {"advantage": advantage})
            for prompt, group, advantages in zip(prompts, groups, advantages_PG, strict=True)
            for ids, advantage in zip(group, advantages, strict=True)
            if advantage or self.reference  # Any other has no gradient.
        ]
        if self.reference:
            rows = self.reference.attach_token_log_probs(rows, micro_batching, self._settings.temperature)
        terms = {
            "dapo": sum(lengths),
            "grpo": len(lengths),
            "dr_grpo": len(lengths) * self._settings.max_new_tokens,
        }[self._settings.loss]
        return StepPlan(self.parts(batch.first_row, rows, micro_batching), terms, batch.tokens + sum(lengths))

    def forward(self, part: ExampleBatch) -> Tensor:
        settings, sequences = self._settings, part.sequences
        log_probs_N = self.token_log_probs(sequences, settings.temperature)
        # The ratio carries the gradient. Its value is 1, since this policy drew the samples, so no clipping.
        ratio_N = (log_probs_N - log_probs_N.detach()).exp()
        loss_N = -ratio_N * self.for_each_token(sequences, [row.metadata["advantage"] for row in part.rows])
        if self.reference and part.rows:
            gap_N = torch.cat([row.metadata["reference"] for row in part.rows]) - log_probs_N
            kl_N = gap_N.expm1() - gap_N
            self.metrics.add(kl=kl_N)
            loss_N = loss_N + settings.beta * ratio_N * kl_N
        if settings.loss == "grpo":
            loss_N = loss_N / self.for_each_token(sequences, [one.trained.sum() for one in sequences])
        return loss_N.sum()

    def sample(
        self, batch: ExampleBatch, step: int | None, size: int, micro_batching: MicroBatching
    ) -> list[list[np.ndarray]]:
        """Samples `size` completions of each prompt. The random numbers depend only on seed, step and row."""
        workers, new_tokens = micro_batching.workers, self._settings.max_new_tokens
        prompts = [one.ids for one in batch.sequences]
        requests = [
            Request(prompt, new_tokens, key_of(self._seed, step, "samples", row), size)
            for row, prompt in enumerate(prompts, batch.first_row)
        ]
        longest = max(map(len, prompts), default=1)
        cached = CACHED_PER_TRAINED_TOKEN * micro_batching.tokens // (size * (longest + new_tokens))
        at_once = max(1, min(cached, 4 * micro_batching.tokens // longest))
        at_once = at_once if longest + new_tokens <= self._padded_columns else 1
        chunks = -(-len(prompts) // at_once)
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        any_worker = (lambda going: workers.sum([going])[0] > 0) if workers.shards_weights else bool
        generate = functools.partial(self._generator.generate, sampling=self._sampling, any_worker=any_worker)
        groups: dict[int, list[np.ndarray]] = {}
        for number in range(max(workers.all_gather_int(chunks)) if workers.shards_weights else chunks):
            some = order[number * at_once : (number + 1) * at_once]
            with self.autocast(cache=True):
                completions = self.infer(functools.partial(generate, [requests[index] for index in some]))
            groups |= {index: completions[n * size : (n + 1) * size] for n, index in enumerate(some)}
        return [groups[index] for index in range(len(prompts))]

    def _check_model(self, resets: Resets, segments: bool) -> None:
        super()._check_model(resets, segments)
        self._generator = Generator(self.model)
        self._padded_columns = self._generator.padded_columns  # Probed now, by all workers together.

    def _text(self, ids: np.ndarray, row: ExampleRow) -> str:
        reply = ids[: len(ids) - (ids[-1] in self._sampling.stop_ids)].tolist()
        return self._encoder.decode_reply(reply, not isinstance(row.metadata["prompt"], str))
