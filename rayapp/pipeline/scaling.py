"""Run a scaling ladder as one sweep, fit its laws, and write the recipe for the budget."""

import functools
from dataclasses import asdict, dataclass

from rayapp import storage
from rayapp.cluster import connect
from rayapp.data.order.streaming import order_of
from rayapp.errors import SweepStopped, UserError
from rayapp.ladders import cautions
from rayapp.ladders.budget import Allocation, allocate, budget_flops
from rayapp.ladders.ladder import Ladder, steps_for
from rayapp.ladders.laws import MIN_POINTS, Estimate, LossLaw, RateLaw, supports_loss_law
from rayapp.ladders.rungs import Rung, rungs_of
from rayapp.models.resizing import Resizer
from rayapp.pipeline.flops import model_size
from rayapp.pipeline.inputs import Inputs
from rayapp.pipeline.ladder_trials import LadderSearch
from rayapp.pipeline.recording import SweepRecording
from rayapp.pipeline.report import write_report
from rayapp.pipeline.sweep import run_trials
from rayapp.recipe import Draft, Recipe, dump_recipe
from rayapp.recipe.extras import require_extras
from rayapp.recipe.scaling import MIN_LEVELS, Scaling
from rayapp.reporting.progress import Progress
from rayapp.reporting.scaling import describe_allocation, describe_laws, draw_laws, rung_table
from rayapp.reporting.tracking import require_clients
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import Lease
from rayapp.runs.start import Start
from rayapp.sweeps.folder import FrozenSweep, SweepFolder
from rayapp.sweeps.recipe_scheduler import RecipeScheduler
from rayapp.sweeps.results import write_table

FORMAT = 1
_RESULT_FILES = ("best.yaml", "scaling.json", "scaling.svg")


@dataclass(frozen=True)
class ScalingResult:
    folder: str
    best_recipe: str
    """The path of best.yaml."""
    best: Allocation
    rungs: list[Rung]
    loss_law: LossLaw
    rate_law: RateLaw | None
    backtest_error: float | None
    warnings: list[str]


def run_scaling(draft: Draft, progress: Progress, local: bool) -> ScalingResult:
    given = draft.check()
    _require_pretraining(given, draft.origin)
    require_clients(given.tracking)
    require_extras(given)
    scaling, sweep = given.scaling or Scaling(), SweepFolder(RunFolder.of(given))
    budget_flops(scaling)  # An unknown card is refused before anything is trained.
    shapes = Resizer(given.model, scaling.scale_depth)
    with Lease(sweep.folder, progress.note) as lease, SweepRecording(lease, progress) as recording:
        frozen = sweep.frozen() if sweep.trials() else None
        proportions = {"the recipe's width": shapes.width, "scaling.scale_depth": scaling.scale_depth}
        if frozen:
            _require_same_proportions(sweep, proportions)
        longest = _own_length(given, frozen, progress, local)
        ladder = Ladder(draft, shapes, longest, frozen.recipe if frozen else None)
        storage.write_checked_json(
            sweep.ladder_file, {"format": FORMAT, "proportions": proportions}, indent=2
        )
        progress.note(
            f"Ladder: widths {ladder.widths}, lengths of {ladder.lengths} steps, learning rates {ladder.rates}"
        )
        new_search = functools.partial(LadderSearch, ladder)
        _, search = run_trials(ladder, sweep, lease, recording, progress, local, new_search)
        progress.end()
        write_table(sweep, list(ladder.parameters), search.trials)
        for name in _RESULT_FILES:  # They may be of another ladder or budget.
            storage.remove(sweep.folder.path(name))
        if search.left and search.interrupted.is_set():
            raise SweepStopped(sum(trial.steps for trial in search.trials))
        write_report([sweep.folder])
        return _write_results(ladder, search, progress)


def _require_pretraining(recipe: Recipe, origin: str) -> None:
    if recipe.train.objective != "pretrain" or not recipe.model.architecture:
        raise UserError(
            f"{origin}: a ladder pretrains models of several sizes from scratch, "
            "so it takes model.architecture and train.objective=pretrain."
        )
    if recipe.model.initial_weights or recipe.train.init_from:
        raise UserError(
            f"{origin}: stored weights fit one size only. Remove model.initial_weights and train.init_from."
        )
    if recipe.data.order != "rayapp":
        raise UserError(
            f"{origin}: with data.order={recipe.data.order}, a longer branch would repeat its parent's rows. "
            "Set data.order=rayapp."
        )


def _require_same_proportions(sweep: SweepFolder, proportions: dict[str, int]) -> None:
    """The sweep compares all other keys, but these decide what model a width stands for."""
    uri, remedy = sweep.ladder_file, "Choose another name to start afresh."
    if not storage.exists(uri):
        raise UserError(f"{sweep.folder.uri} is a sweep, and not a ladder. Add name=NAME.")
    stored = storage.read_checked_json(uri, FORMAT, remedy)
    for key, now in proportions.items():
        with storage.parsing(uri, remedy):
            before = stored["proportions"][key]
        if before != now:
            raise UserError(
                f"Changing {key} from {before} to {now} would change every rung's model. {remedy}"
            )


def _own_length(recipe: Recipe, frozen: FrozenSweep | None, progress: Progress, local: bool) -> int:
    """The recipe's steps. Only with `epochs` does that take the tokenized data."""
    if not recipe.train.epochs:
        return recipe.train.steps or steps_for(recipe, recipe.train.tokens or 1)
    if frozen:
        return order_of(recipe, next(iter(frozen.corpora.values()))).steps
    folder = RunFolder.of(recipe)
    inputs = Inputs(recipe, Start(folder), progress)
    with connect(folder.path("logs"), local, progress.note, recipe.cluster) as cluster:
        return order_of(recipe, inputs.corpus(cluster)).steps


def _write_results(ladder: Ladder, search: RecipeScheduler, progress: Progress) -> ScalingResult:
    folder, rungs = search.folder.folder, rungs_of(ladder, search.trials)
    if search.left:  # A rung that lacks its best rate would bend the fit.
        raise UserError("The time was up before the ladder's end. Raise sweep.minutes, and run it again.")
    warnings = list(cautions.trial_warnings(ladder, search.trials, rungs))
    parameters, tokens = [one.parameters for one in rungs], [one.tokens for one in rungs]
    if not supports_loss_law(parameters, tokens):
        cause = next((f"{one.name}: {one.reason}" for one in search.trials if one.status != "completed"), "")
        raise UserError(
            f"A fit needs {MIN_POINTS} rungs, of {MIN_LEVELS} sizes and {MIN_LEVELS} lengths, and {len(rungs)} "
            f"have a completed trial. See {folder.path('trials.csv')}. {cause}".strip()
        )
    progress.note(rung_table(rungs))
    loss_law = LossLaw.fit(parameters, tokens, [one.loss for one in rungs])
    inner = [(one.parameters, one.tokens, one.learning_rate) for one in rungs if not one.edge]
    rate_law = RateLaw.fit(*zip(*inner, strict=True)) if inner else None
    backtest_error = cautions.backtest(rungs)
    progress.note(describe_laws(loss_law, rate_law, backtest_error))
    warnings += cautions.fit_warnings(loss_law, rate_law, backtest_error)

    tokenizer = search.planner.plan(search.trials[0]).corpus.tokenizer
    best = allocate(
        ladder,
        rungs,
        loss_law,
        rate_law,
        lambda width: model_size(ladder.recipe({ladder.width_key: width}), tokenizer),
    )
    warnings += cautions.allocation_warnings(best, rungs)
    warnings += cautions.repeat_warnings(ladder, search.planner, best)
    result = ScalingResult(
        folder.uri, folder.path("best.yaml"), best, rungs, loss_law, rate_law, backtest_error, warnings
    )
    _store(result, ladder, folder)
    progress.note(describe_allocation(best))
    for warning in warnings:
        progress.note(f"Warning: {warning}")
    return result


def _store(result: ScalingResult, ladder: Ladder, folder: RunFolder) -> None:
    def plain(values: dict[str, object]) -> dict[str, object]:
        return {key: one._asdict() if isinstance(one, Estimate) else one for key, one in values.items()}

    best, loss_law, rate_law = result.best, result.loss_law, result.rate_law
    summary = {
        "format": FORMAT,
        "rungs": [asdict(one) for one in result.rungs],
        "loss": plain({**loss_law.coefficients}),
        "learning_rate": plain({**rate_law.coefficients}) if rate_law else None,
        "backtest_error": result.backtest_error,
        "best": plain(vars(best)),
        "warnings": result.warnings,
    }
    storage.write_checked_json(folder.path("scaling.json"), summary, indent=2)
    storage.write_bytes(
        folder.path("scaling.svg"), draw_laws(result.rungs, loss_law, rate_law, best).encode()
    )
    values = ladder.values(best.width, float(f"{best.learning_rate.value:.3g}"), best.steps)
    recipe = ladder.recipe(values | {"name": f"{ladder.base.name:.195}-best"})
    notes = "\n".join([describe_allocation(best), *(f"Warning: {one}" for one in result.warnings)])
    header = "".join(f"# {line}\n" for line in notes.splitlines())
    storage.write_bytes(result.best_recipe, (header + dump_recipe(recipe, defaults=False)).encode())
