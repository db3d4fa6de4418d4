"""Errors that a user can act on. Anything else that is raised is a bug or a fault of the machine."""


class UserError(Exception):
    """A mistake in the recipe, the data or the request. The message names the cause and the remedy."""


class Stopped(Exception):
    """Training was asked to stop and saved a checkpoint first. Running the recipe again resumes it."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return f"Stopped after step {self.step}, which is saved. Run the same command again to resume."


def brief(error: BaseException) -> str:
    """Another library's message as one line, to quote inside ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:400]}…"
