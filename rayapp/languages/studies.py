"""`languages study`: trains a model for each language and seed, and scores every checkpoint."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rayapp import storage
from rayapp.cluster import connect
from rayapp.data.languages import rules
from rayapp.data.megatron.samples import split_ranges
from rayapp.data.read import files
from rayapp.errors import SweepStopped, UserError
from rayapp.languages.models import TestSet, TrainedModel
from rayapp.languages.results import Curve, write_results
from rayapp.languages.scoring import ScoringTask, start_scoring
from rayapp.pipeline.command import command
from rayapp.pipeline.inputs import Inputs
from rayapp.pipeline.recording import SweepRecording
from rayapp.pipeline.repairs import repairing
from rayapp.pipeline.sweep import run_trials
from rayapp.recipe import Draft, Overrides, Recipe, RecipeLike
from rayapp.recipe.languages import Study
from rayapp.recipe.loading import load_section
from rayapp.reporting.progress import Progress
from rayapp.reporting.tracking import require_clients
from rayapp.runs.folder import Frozen, RunFolder
from rayapp.runs.lease import Lease
from rayapp.runs.start import Start
from rayapp.sweeps.folder import SweepFolder, identity
from rayapp.sweeps.recipe_scheduler import RecipeScheduler
from rayapp.sweeps.space import Space

FORMAT = 2
_POSITIONS = "model.position_embeddings"


@dataclass(frozen=True)
class StudyResult:
    folder: str
    curves: list[Curve]
    warnings: list[str]


@repairing
def study(recipe: RecipeLike, overrides: Overrides = (), *, local: bool = False) -> StudyResult:
    """Run or resume the study that a recipe's `study` section describes.

    Raises UserError for a mistake, and Stopped after Ctrl-C or SIGTERM.
    """
    draft = Draft.read(recipe).overridden(overrides)
    settings = load_section(Study, draft.content.get("study") or {}, f"{draft.origin}: study")
    space, source = as_sweep(draft, settings)
    base, sweep_folder = space.base, SweepFolder(RunFolder.of(space.base))
    require_clients(base.tracking)
    with (
        command() as progress,
        Lease(sweep_folder.folder, progress.note) as lease,
        SweepRecording(lease, progress) as recording,
    ):
        tests = _test_sets(space, source, settings, sweep_folder, progress, local)
        _, scheduler = run_trials(space, sweep_folder, lease, recording, progress, local)
        progress.end()
        if scheduler.interrupted.is_set():
            raise SweepStopped(sum(trial.steps for trial in scheduler.trials))
        models = list(_models(scheduler, sweep_folder, source, settings, tests))
        broken = [one for one in scheduler.trials if one.status != "completed"]
        warnings = [f"{one.name} is left out: {one.status}. {one.reason}" for one in broken]
        if not models:
            raise UserError(f"No model of the study was trained. {' '.join(warnings[:1])}")
        _score([one for model in models for one in model.tasks], base, progress, local)
        curves = write_results(models, settings, sweep_folder.folder.uri)
        for warning in warnings:
            progress.note(f"Warning: {warning}")
    return StudyResult(sweep_folder.folder.uri, curves, warnings)


def as_sweep(draft: Draft, settings: Study) -> tuple[Space, str]:
    """Returns the study as a grid sweep that keeps all trials and checkpoints, and its source's name."""
    draft = replace(draft, content={key: value for key, value in draft.content.items() if key != "study"})
    given = draft.check()
    if given.sweep or len(given.data.sources) != 1 or not given.train.checkpoint_every:
        raise UserError(f"{draft.origin}: a study has one source, train.checkpoint_every, and no 'sweep'.")
    (source,) = given.data.sources
    has_test_share = given.data.split_shares[2] and not given.data.sources[source].validation
    if not (settings.test or (given.data.order != "rayapp" and has_test_share)):
        raise UserError(
            f"{draft.origin}: study.test names the files to score on. Without it, the sentences are those of "
            "data.split's third share, which takes data.order=documents and a source without 'validation'."
        )
    families = {rules.language(name).markers for name in settings.languages}
    if foreign := [name for name in settings.also_test if rules.language(name).markers not in families]:
        raise UserError(f"{draft.origin}: study.also_test: {foreign[0]} has other markers than any model.")
    axes: dict[str, list[Any]] = {_language_key(source): settings.languages, "seed": settings.seeds}
    axes[_POSITIONS] = settings.position_embeddings
    grid = {key: {"grid": list(dict.fromkeys(values))} for key, values in axes.items()}
    sweep = {"parameters": grid, "search": "grid", "scheduler": "none"}
    return Space(draft.overridden({"train.keep_checkpoints": "all", "sweep": sweep})), source


def _language_key(source: str) -> str:
    return f"data.sources.{source}.perturbation"


def _require_same_rules(names: list[str], sweep_folder: SweepFolder) -> None:
    """Models that were trained on one version of a function must not be scored on another."""
    uri = sweep_folder.folder.path("study.json")
    now = {name: storage.digest(rules.identity(name)) for name in names}
    begun = storage.exists(uri) and sweep_folder.trials()
    before = storage.read_checked_json(uri, FORMAT)["rules"] if begun else {}
    if changed := next((name for name in now if before.get(name, now[name]) != now[name]), None):
        remedy = "Restore it, or choose another name."
        raise UserError(f"The file of {changed} has changed since this study began. {remedy}")
    storage.write_checked_json(uri, {"format": FORMAT, "rules": before | now}, indent=2)


def _test_sets(
    space: Space, source: str, settings: Study, sweep_folder: SweepFolder, progress: Progress, local: bool
) -> dict[str, TestSet]:
    """Tokenizes each language's test sentences before training, so that a wrong file costs no time."""
    folder, sets = sweep_folder.folder, {}
    names = list(dict.fromkeys([*settings.languages, *settings.also_test]))
    _require_same_rules(names, sweep_folder)
    test_files = {files.identity(file.uri) for file in files.find_files(settings.test)}
    frozen = sweep_folder.frozen().corpora if sweep_folder.exists() and sweep_folder.trials() else {}
    with connect(folder.path("logs"), local, progress.note, space.base.cluster) as cluster:
        for name in names:
            recipe = space.recipe(values := {_language_key(source): name})
            known = frozen.get(identity(values))
            start = Start(folder, frozen=Frozen(recipe, known)) if known else Start(folder)
            corpus = Inputs(recipe, start, progress).corpus(cluster)
            trained = (file for shard in corpus.sources[source].train for file in shard.files)
            if leak := next((file for file in trained if files.identity(file) in test_files), None):
                raise UserError(f"{leak} is in study.test and in the source. Leave it out with 'exclude'.")
            if settings.test:
                own = {"path": settings.test, "validation": [], "exclude": []}
                tested = space.recipe(values | {f"data.sources.{source}.{key}": own[key] for key in own})
                same_tokenizer = Start(folder, frozen=Frozen(recipe, corpus))
                corpus = Inputs(tested, same_tokenizer, progress).corpus(cluster)
            listed = corpus.sources[source].train
            count = sum(shard.documents for shard in listed)
            documents = range(count) if settings.test else split_ranges(recipe.data.split, count)[2]
            sets[name] = TestSet(name, listed, documents or range(0), corpus.tokenizer, folder.tokens_folder)
            if not sets[name]:
                raise UserError(f"The study has no test sentence that {name} affects.")
    return sets


def _models(
    scheduler: RecipeScheduler,
    sweep_folder: SweepFolder,
    source: str,
    settings: Study,
    tests: dict[str, TestSet],
) -> Iterator[TrainedModel]:
    """Yields the models in the order of the study's lists. Trials that are no longer listed are skipped."""
    keys = _language_key(source), _POSITIONS, "seed"
    done = {tuple(map(one.values.get, keys)): one for one in scheduler.trials if one.status == "completed"}
    cells = itertools.product(settings.languages, settings.position_embeddings, settings.seeds)
    for name, positions, seed in dict.fromkeys(cells):
        if trial := done.get((name, positions, seed)):
            markers = rules.language(name).markers
            others = [one for one in settings.also_test if rules.language(one).markers == markers]
            own_tests = {one: tests[one] for one in (name, *others)}
            yield TrainedModel(name, sweep_folder.run_of(trial), own_tests, settings.test_sentences)


def _score(tasks: list[ScoringTask], base: Recipe, progress: Progress, local: bool) -> None:
    if not (pending := [one for one in tasks if not storage.exists(one.uri)]):
        return
    progress.note(f"Scoring {len(pending):,} checkpoints")
    start = functools.partial(start_scoring, base.cluster.gpu_memory_limit)
    with connect(
        None, local, progress.note, base.cluster.model_copy(update={"workers": "auto"}), runs=1
    ) as pool:
        progress.begin("checkpoint", len(pending))
        for done, _ in enumerate(pool.map_on_devices(start, pending, [pending[0].checkpoint.uri]), 1):
            progress.advance(done)
        progress.end()
