"""How runs differ: in the keys of their recipes, and in their tokenizers."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

from rayapp import storage
from rayapp.data.order.streaming import order_of, weight_phases
from rayapp.errors import first_few
from rayapp.recipe import Recipe
from rayapp.recipe.loading import flat_keys
from rayapp.recipe.objectives import BUILT_IN
from rayapp.recipe.schedule import warmup_steps
from rayapp.recipe.train_values import as_ranges
from rayapp.reporting.history import History
from rayapp.runs.start import parent_of

_NAMES_LISTED = 4
_EXPERT_KEYS = ("train.expert_", "model.lora.experts")


def recipe_keys(recipe: Recipe) -> dict[str, Any]:
    """Without `tracking`, whose URI may hold a password, and the settings of objectives that are not in use."""
    keys = flat_keys(recipe.model_dump(exclude={"name", "sweep", "scaling", "tracking"}))
    unused = tuple(f"train.{name}." for name in BUILT_IN if name != recipe.train.objective)
    return {key: one for key, one in keys.items() if one not in (None, [], {}) and not key.startswith(unused)}


def compare(runs: Sequence[History]) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """The keys that differ, each with every run's value, and the keys that the runs share."""
    written = [recipe_keys(run.recipe) for run in runs]
    columns = {key: [keys.get(key) for keys in written] for key in itertools.chain(*written)}
    shared = {key: values[0] for key, values in columns.items() if _all_equal(values)}
    if len(runs) == 1:
        return {}, shared
    meant = [keys | _meanings(run, keys) for run, keys in zip(runs, written, strict=True)]
    shards, without_effect = list(map(_shards, runs)), tuple(_without_effect(runs))
    differing = {}
    for key, values in columns.items():
        if key in shared or key.startswith(without_effect):
            continue
        # Runs that mean the same are shown with one spelling.
        for meanings in ([keys.get(key) for keys in meant], [own.get(key, object()) for own in shards]):
            values = [values[meanings.index(meaning)] for meaning in meanings]
        if not _all_equal(values):
            differing[key] = values
    return differing | dict(_changed_inputs(runs, differing)), shared


def _all_equal(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values)


def _meanings(history: History, written: dict[str, Any]) -> dict[str, Any]:
    """What the keys that can be spelt in several ways come to."""
    recipe, run = history.recipe, history.run
    data, train, steps = recipe.data, recipe.train, order_of(recipe, history.corpus).steps
    batch_size, sizes = _phases(train.batch_sizes), _source_tokens(history)
    meant: dict[str, Any] = {"train.steps": steps, "train.batch_size": batch_size}
    meant |= dict.fromkeys(("train.epochs", "train.tokens"), (steps, batch_size, data.sequence_length, sizes))
    meant |= dict.fromkeys(("tokenizer", "tokenizer.train.vocab_size"), history.corpus.tokenizer.fingerprint)
    resets = ("isolate_documents", "reset_position_ids", "reset_attention_mask", "eod_mask_loss")
    meant |= dict(zip((f"data.{key}" for key in resets), (all(data.resets), *data.resets), strict=True))
    meant["train.skip_steps"] = as_ranges(train.skip_steps)
    meant["data.split"] = data.split_shares
    meant["train.warmup_steps"] = warmup_steps(train, steps)
    meant["cluster.workers"] = recipe.cluster.fewest_workers, recipe.cluster.most_workers
    for key in written.keys() & {"model.pretrained", "model.initial_weights", "train.distill.teacher"}:
        meant[key] = _place(written[key]).removesuffix("/model")
    if train.init_from:
        meant["train.init_from"] = parent_of(train.init_from, run.storage_root).uri, history.branch_step
    blend = data.weighted and _phases({start: _shares(one) for start, one in weight_phases(data).items()})
    for name, source in data.sources.items():
        meant[f"data.sources.{name}.path"] = list(map(_place, source.path))
        meant[f"data.sources.{name}.validation"] = list(map(_place, source.validation))
        meant[f"data.sources.{name}.weight"] = blend
    if recipe.model.architecture and history.result:  # The exported config states transformers' defaults.
        with suppress(FileNotFoundError, ValueError):
            config = json.loads(storage.read_bytes(run.path("model", "config.json")))
            defaults = flat_keys(config, "model.architecture.")
            meant |= {key: value for key, value in defaults.items() if key not in written}
    return meant


def _place(path: str) -> str:
    return storage.absolute(path).rstrip("/")


def _shares(weights: dict[str, float]) -> dict[str, Fraction]:
    exact = {source: Fraction(str(weight)) for source, weight in weights.items()}
    total = sum(exact.values())
    return {source: weight / total for source, weight in exact.items() if weight}


def _phases(schedule: dict[int, Any]) -> list[tuple[int, Any]]:
    """The steps at which a schedule takes a new value."""
    return [next(same) for _, same in itertools.groupby(sorted(schedule.items()), key=lambda phase: phase[1])]


def _shards(history: History) -> dict[str, list[str]]:
    """Shards are named by their content, so equal ones were made of the same files, wherever those lay."""
    return {
        f"data.sources.{name}.{key}": [shard.id for shard in shards]
        for name, source in history.corpus.sources.items()
        for key, shards in (("path", source.train), ("validation", source.validation))
        if shards
    }


def _source_tokens(history: History) -> dict[str, int]:
    return {
        name: sum(shard.used.tokens for shard in one.train) for name, one in history.corpus.sources.items()
    }


def _without_effect(runs: Sequence[History]) -> Iterator[str]:
    """An earlier release's run has values for newer keys that keep its behaviour. Most models ignore them."""
    yield "storage"
    if not any("expert_imbalance" in run.metrics for run in runs):
        yield from _EXPERT_KEYS
    # The loader decides only whether a pretrained model comes with its vision tower.
    sizes = {(run.recipe.model.pretrained, run.parameters.total) for run in runs if run.parameters.total}
    models = [model for model, _ in sizes if model]
    if len(set(models)) == len(models):
        yield "model.loader"


def _changed_inputs(runs: Sequence[History], differing: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """The sizes of the sources whose files changed between runs that read them in the same way."""
    if not _all_equal([run.corpus.tokenizer for run in runs]) or "train.objective" in differing:
        return
    sizes = list(map(_source_tokens, runs))
    for name in sizes[0]:
        own = (key for key in differing if key.startswith(f"data.sources.{name}."))
        if all(key.endswith(".weight") for key in own):
            tokens = [own.get(name) for own in sizes]
            if not _all_equal(tokens):
                yield f"tokens in {name}", tokens


def tokenizer_warning(runs: Sequence[History]) -> str | None:
    examples = {run.corpus.tokenizer.fingerprint: run for run in runs}
    if len(examples) < 2:
        return None
    rules = {fingerprint: _rules(run) for fingerprint, run in examples.items()}
    groups: dict[str, list[History]] = {}
    for run in runs:
        groups.setdefault(rules[run.corpus.tokenizer.fingerprint], []).append(run)
    if len(groups) < 2:
        return None
    described = "; ".join(
        f"{'another' if index else 'one'} of {group[0].corpus.tokenizer.vocab_size:,} tokens for "
        + first_few([run.label for run in group], _NAMES_LISTED)
        for index, group in enumerate(groups.values())
    )
    return (
        f"The tokenizers differ: {described}. Losses and counts of tokens cannot be compared between them, "
        "since a tokenizer that cuts text finer has a lower loss for each token."
    )


def _rules(history: History) -> str:
    """A hash of how a tokenizer cuts text. Its fingerprint also changes when transformers saves it anew."""
    tokenizer = history.corpus.tokenizer
    with suppress(OSError, ValueError, KeyError):
        uri = storage.join(history.run.tokens_folder, tokenizer.folder, "tokenizer.json")
        stored = json.loads(storage.read_bytes(uri))
        added = [(token["id"], token["content"]) for token in stored["added_tokens"]]
        return storage.digest(added, *(stored[part] for part in ("normalizer", "pre_tokenizer", "model")))
    return tokenizer.fingerprint
