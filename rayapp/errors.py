"""Errors that a user can act on. Any other exception is a bug or a failure of the machine."""

from collections.abc import Iterator, Sequence


class UserError(Exception):
    """A mistake in the recipe, the data or the request. The message names the cause and the remedy."""


class Damaged(UserError):
    """A file that rayapp stored is no longer as it was written. Without a `cause`, it is missing."""

    def __init__(self, uri: str, cause: str, remedy: str = "") -> None:
        super().__init__(uri, cause, remedy)
        self.uri, self.cause, self.remedy = uri, cause, remedy

    @property
    def finding(self) -> str:
        return f"{self.uri} is damaged: {self.cause}." if self.cause else f"{self.uri} is missing."

    def __str__(self) -> str:
        return f"{self.finding} {self.remedy}".rstrip()


class Stopped(Exception):
    """Training was asked to stop and saved a checkpoint first. Running the recipe again resumes it."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        if not self.step:
            return "Stopped before the first step. Run the same command again to begin."
        return f"Stopped after step {self.step}, which is saved. Run the same command again to resume."


class SweepStopped(Stopped):
    """A sweep was asked to stop. `step` is the sum of the steps of all trials."""

    def __str__(self) -> str:
        return "Stopped, with every trial saved. Run the same command again to resume."


class OutOfMemory(UserError):
    """A worker ran out of memory with a micro-batch of `rows`: 0 for the model alone, None if unknown."""

    def __init__(self, rows: int | None) -> None:
        super().__init__(rows)
        self.rows = rows

    def __str__(self) -> str:
        if self.rows and self.rows > 1:
            remedy = f"Set train.micro_batch_size below {self.rows}, which changes no batch"
        else:
            remedy = "Try train.activation_checkpointing=true" if self.rows else "Use more memory"
        return f"A worker ran out of memory. {remedy}, or shard the model with cluster.parallelism=fsdp."


class Diverged(UserError):
    """The loss or its gradient is NaN or infinite. `finding` says which, and at what step."""

    def __init__(self, finding: str, remedy: str = "", steps: range = range(0)) -> None:
        """`steps` run from the last one that made an update to the one at which it showed."""
        super().__init__(finding, remedy, steps)
        self.finding, self.remedy, self.steps = finding, remedy, steps

    def __str__(self) -> str:
        return f"{self.finding}: training diverged. {self.remedy}".rstrip()


class RewardFailed(UserError):
    """Every worker raises it at the same point, with the weights intact, so they can be saved first."""


class ModelTooLarge(UserError):
    """The model is estimated not to fit in a worker's memory."""


class TooFewWorkers(ModelTooLarge):
    """The model would fit if it were sharded over more workers."""


class TooFewGpus(UserError):
    """One copy of a model needs `needed` GPUs for inference, which is more than it was given."""

    def __init__(self, needed: int) -> None:
        super().__init__(needed)
        self.needed = needed


class UnfitNode(UserError):
    """A node has a faulty GPU or cannot reach the storage. Other nodes may be fine."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that led to it, hidden ones included."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def brief(error: BaseException) -> str:
    """Another library's message as one line, to quote inside ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:400]}…"


def first_few(names: Sequence[str], shown: int = 5) -> str:
    """List names for a message, as in 'a, b and 3 more'."""
    return ", ".join(names[:shown]) + f" and {len(names) - shown:,} more" * (len(names) > shown)
