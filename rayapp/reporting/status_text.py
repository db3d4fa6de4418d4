"""The status of runs and sweeps as text for a terminal."""

import textwrap
import time

from rayapp.reporting.text import duration, table, task_headline
from rayapp.runs.status import LastFault, Status

# A shorter time without a step is not worth a word.
_QUIET_SECONDS = 30


def describe(found: Status | list[Status]) -> str:
    if isinstance(found, list):
        return _table("run", found) if found else "There are no runs yet."
    fields = _figures(found) | {
        "tasks": _scores(found),
        "job on": found.host or "",
        "message": _message(found),
        "last fault": _fault(found.last_fault) if found.last_fault else "",
        "updated": _when(found.updated) if found.updated else "",
    }
    lines = [found.folder, *(f"{name:<11}{value}" for name, value in fields.items() if value)]
    lines += [f"Warning: {warning}" for warning in found.warnings]
    if found.trials:
        lines += ["", _table("trial", found.trials)]
    return "\n".join(lines)


def log_line(status: Status) -> str:
    figures = _figures(status)
    state = figures.pop("state")
    named = (f"{name} {value}" for name, value in figures.items() if value)
    return "  ".join([status.name, state, *named, *_remarks(status)])


def _figures(status: Status) -> dict[str, str]:
    def shown(value: float | None, form: str, unit: str = "") -> str:
        return "" if value is None else f"{value:{form}}{unit}"

    return {
        "state": status.state + f" ({status.phase})" * (status.phase not in (None, "training")),
        "step": f"{status.step:,}" + (f"/{status.steps:,}" if status.steps else ""),
        "loss": shown(status.loss, ".3f"),
        "held out": shown(status.validation_loss, ".3f"),
        "speed": shown(status.tokens_per_second, ",.0f", " tokens/s"),
        "time left": "" if status.seconds_left is None else duration(status.seconds_left),
        "workers": shown(status.workers, ","),
        "checkpoint": shown(status.last_checkpoint, ","),
    }


def _table(title: str, statuses: list[Status]) -> str:
    names = [one.name + "/trials" * (one.kind == "sweep") for one in statuses]
    figures = list(map(_figures, statuses))
    columns = [name for name in figures[0] if any(one[name] for one in figures)]
    rows = [[name, *map(one.__getitem__, columns)] for name, one in zip(names, figures, strict=True)]
    remarks = [f"{name}: {text}" for name, one in zip(names, statuses, strict=True) for text in _remarks(one)]
    lines = table([title, *columns], rows).splitlines()
    return "\n".join([*map(str.rstrip, lines), *[""] * bool(remarks), *remarks])


def _remarks(status: Status) -> list[str]:
    fault = f"Last fault {_fault(status.last_fault)}" if status.last_fault else ""
    warnings = [f"Warning: {text}" for one in (status, *status.trials) for text in one.warnings]
    return [
        textwrap.shorten(text, 400, placeholder=" …")
        for text in (_message(status), _scores(status), fault, *warnings)
        if text
    ]


def _scores(status: Status) -> str:
    return f"step {status.scores_step:,}: {task_headline(status.scores)}" if status.scores else ""


def _message(status: Status) -> str:
    repeats_fault = status.last_fault and status.message == status.last_fault.message
    parts = [] if repeats_fault or not status.message else [status.message]
    if (quiet := status.seconds_since_step or 0) >= _QUIET_SECONDS and status.phase == "training":
        parts.insert(0, f"No step for {duration(quiet)}.")
    return " ".join(parts)


def _fault(fault: LastFault) -> str:
    when = f", {_when(fault.time)}" if fault.time else ""
    return f"at step {fault.step:,}{when}: {fault.message}"


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
