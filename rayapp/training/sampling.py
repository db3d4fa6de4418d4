"""Generates the replies to `train.samples` between steps."""

import functools
from collections.abc import Callable

from rayapp.data.order.batches import worker_slice
from rayapp.data.permutation import key_of
from rayapp.data.tokenize.chat_encoding import chat_encoder
from rayapp.generation.prompts import sample_prompts
from rayapp.generation.text import TextGenerator
from rayapp.objectives.language import LanguageObjective
from rayapp.recipe.samples import Samples
from rayapp.runs.replies import record_replies
from rayapp.training.group import WorkerGroup
from rayapp.training.job import TrainingJob


class Sampler:
    """Every worker has one, and takes a share of the prompts. It uses none of torch's random numbers."""

    def __init__(
        self,
        settings: Samples,
        job: TrainingJob,
        objective: LanguageObjective,
        group: WorkerGroup,
        micro_batch_size: int,
        note: Callable[[str], None],
    ) -> None:
        self._settings, self._run, self._objective, self._group = settings, job.run, objective, group
        self._note, recipe = note, job.recipe
        encoder = chat_encoder(job.reader.tokenizer, job.reader.tokens_folder)
        self._texts = TextGenerator(objective.model, encoder, in_training=True)
        prompts = sample_prompts(settings, encoder, recipe.data.sequence_length)
        longest = max(len(self._texts.encode(prompt)) for prompt in prompts) + settings.max_new_tokens
        own = worker_slice(len(prompts), group.rank, group.size)
        self._generate = functools.partial(
            self._texts.generate,
            prompts[own.start : own.stop],
            # The same at every step, so that a reply changes only because the model has.
            [key_of(recipe.seed, "replies", number) for number in own],
            settings.max_new_tokens,
            settings.temperature,
            top_p=1.0,
            batch_size=max(
                1, micro_batch_size * recipe.tokens_per_row // longest
            ),  # Memory was planned for it.
            any_worker=(lambda going: group.sum([going])[0] > 0) if group.shards_weights else bool,
        )

    def after_step(self, step: int, validated: bool, last: bool) -> None:
        """Writes the replies if they are due. Step 0 is the model before training."""
        every = self._settings.every
        if not (last or (step % every == 0 if every else validated)):
            return
        with self._objective.autocast():
            completions = [
                one for some in self._group.gather(self._objective.infer(self._reply)) for one in some
            ]
        if self._group.rank == 0:
            prompts = self._settings.prompts
            record_replies(self._run, step, prompts, completions)
            asked = prompts[0] if isinstance(prompts[0], str) else prompts[0][-1].get("content", "")
            self._note(f"step {step:,}  reply to {_shortened(asked, 60)}: {_shortened(completions[0], 200)}")

    def _reply(self) -> list[str]:
        self._texts.generator.padded_columns  # noqa: B018 (its probe needs all workers at once)
        return self._generate()


def _shortened(value: object, length: int) -> str:
    text = str(value)
    return repr(text if len(text) <= length else f"{text[:length]}...")
