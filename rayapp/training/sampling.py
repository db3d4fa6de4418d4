"""Generates the replies to `train.samples` between steps."""

from collections.abc import Callable

from rayapp.data.order.batches import worker_slice
from rayapp.data.permutation import key_of
from rayapp.data.tokenize.chat_encoding import chat_encoder
from rayapp.generation.prompts import sample_prompts
from rayapp.generation.text import TextGenerator
from rayapp.objectives.language import LanguageObjective
from rayapp.runs.replies import record_replies
from rayapp.training.job import TrainingJob
from rayapp.training.trainer import Trainer


class Sampler:
    """Every worker has one, and takes a share of the prompts. It uses none of torch's random numbers."""

    def __init__(self, job: TrainingJob, trainer: Trainer, note: Callable[[str], None]) -> None:
        recipe, self._group = job.recipe, trainer.group
        assert recipe.train.samples and isinstance(trainer.objective, LanguageObjective)
        self._settings, self._objective = recipe.train.samples, trainer.objective
        self._run, self._note = job.run, note
        encoder = chat_encoder(job.reader.tokenizer, job.reader.tokens_folder)
        self._texts = TextGenerator(self._objective.model, encoder, in_training=True)
        prompts = sample_prompts(self._settings, encoder, recipe.data.sequence_length)
        own = worker_slice(len(prompts), self._group.data.rank, self._group.data.size)
        self._prompts = prompts[own.start : own.stop]
        # The same at every step, so that a reply changes only because the model has.
        self._seeds = [key_of(recipe.seed, "replies", number) for number in own]
        longest = max(len(self._texts.encode(prompt)) for prompt in prompts) + self._settings.max_new_tokens
        # Memory was planned for the tokens of one micro-batch.
        self._batch_size = max(1, trainer.micro_batch_size * recipe.tokens_per_row // longest)

    def after_step(self, step: int, validated: bool, last: bool) -> None:
        every = self._settings.every
        if last or (step % every == 0 if every else validated):
            self.sample(step)

    def sample(self, step: int) -> None:
        """Writes the replies of the model as it is after `step` steps, and shows the first."""
        with self._objective.autocast():
            own = self._objective.infer(self._generate)
        completions = [one for some in self._group.data.gather(own) for one in some]
        if self._group.rank == 0:
            prompts = self._settings.prompts
            record_replies(self._run, step, prompts, completions)
            asked = prompts[0] if isinstance(prompts[0], str) else prompts[0][-1].get("content", "")
            self._note(f"step {step:,}  reply to {_shortened(asked, 60)}: {_shortened(completions[0], 200)}")

    def _generate(self) -> list[str]:
        group, settings = self._group, self._settings
        self._texts.generator.padded_columns  # noqa: B018 (its probe needs all workers at once)
        return self._texts.generate(
            self._prompts,
            self._seeds,
            settings.max_new_tokens,
            settings.temperature,
            top_p=1.0,
            batch_size=self._batch_size,
            any_worker=(lambda going: group.sum([going])[0] > 0) if group.shards_weights else bool,
        )


def _shortened(value: object, length: int) -> str:
    text = str(value)
    return repr(text if len(text) <= length else f"{text[:length]}...")
