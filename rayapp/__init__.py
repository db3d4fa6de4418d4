"""From text files to a trained language model, on Ray. docs/commands.md describes the names here."""

import importlib
from typing import TYPE_CHECKING, Any

from rayapp import imports
from rayapp.errors import Stopped, UserError

imports.hide_torchao_warnings()

if TYPE_CHECKING:
    from rayapp.api.check import check
    from rayapp.api.curate import curate
    from rayapp.api.eval_perplexity import eval_perplexity
    from rayapp.api.eval_squad import eval_squad
    from rayapp.api.eval_tasks import eval_tasks
    from rayapp.api.evaluator import evaluator
    from rayapp.api.export import export
    from rayapp.api.generate import generate
    from rayapp.api.generate_files import generate_files
    from rayapp.api.init import init
    from rayapp.api.objective import objective
    from rayapp.api.peek import peek
    from rayapp.api.peek_dropped import peek_dropped
    from rayapp.api.peek_spikes import peek_spikes
    from rayapp.api.plan import plan
    from rayapp.api.prepare import prepare
    from rayapp.api.quantize import quantize
    from rayapp.api.report import report
    from rayapp.api.scaling import scaling
    from rayapp.api.schema import schema
    from rayapp.api.status import status
    from rayapp.api.sweep import sweep
    from rayapp.api.train import train
    from rayapp.api.verify import verify
    from rayapp.evaluation.language_model import LanguageModel
    from rayapp.objectives.log_probs import Pairs, Tokens
    from rayapp.recipe.section import Settings

__all__ = [
    "LanguageModel",
    "Pairs",
    "Settings",
    "Stopped",
    "Tokens",
    "UserError",
    "check",
    "curate",
    "eval_perplexity",
    "eval_squad",
    "eval_tasks",
    "evaluator",
    "export",
    "generate",
    "generate_files",
    "init",
    "objective",
    "peek",
    "peek_dropped",
    "peek_spikes",
    "plan",
    "prepare",
    "quantize",
    "report",
    "scaling",
    "schema",
    "status",
    "sweep",
    "train",
    "verify",
]
_CLASSES = {
    "LanguageModel": "evaluation.language_model",
    "Pairs": "objectives.log_probs",
    "Tokens": "objectives.log_probs",
    "Settings": "recipe.section",
}


def __getattr__(name: str) -> Any:
    # Every Ray process imports this package, and most need none of the verbs.
    if name in __all__:
        return getattr(importlib.import_module("rayapp." + _CLASSES.get(name, f"api.{name}")), name)
    raise AttributeError(f"module 'rayapp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
