"""Format text, durations and tables for a terminal."""

import re

_TASK_SCORES_SHOWN = 9
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that a document cannot command the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def headline(metrics: dict[str, float]) -> str:
    """Format the metrics that show whether an objective is learning, each with spaces before it."""
    forms = {"accuracy": ".1%", "pair_accuracy": ".1%", "margin": ".3f", "reward": ".3f", "divergence": ".4f"}
    return "".join(f"  {name} {metrics[name]:{form}}" for name, form in forms.items() if name in metrics)


def task_headline(scores: dict[str, float]) -> str:
    """The first few scores. Groups come before their tasks."""
    shown = [f"{name} {value:.4f}" for name, value in list(scores.items())[:_TASK_SCORES_SHOWN]]
    return "  ".join(shown) + f"  and {len(scores) - len(shown):,} more" * (len(scores) > len(shown))


def highlighted(text: str, colour: bool) -> str:
    """Green on a terminal, and in brackets elsewhere. The text must be printable already."""
    return f"\x1b[32m{text}\x1b[0m" if colour else f"⟦{text}⟧"


def table(header: list[str], rows: list[list[str]]) -> str:
    """Align the first column left and the others right. Nothing is cut to the terminal's width."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in [header, *rows]
    )
