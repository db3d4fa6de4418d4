"""`generate` over files: check the prompts, spread them over the workers, and write each part that comes back."""

import functools
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from rayapp import storage
from rayapp.cluster import Cluster, connect
from rayapp.data.chat.tool_schemas import tool_schemas
from rayapp.data.prepare.prompts import Part, PromptReader, StagedPiece, parts_of, stage
from rayapp.data.read.files import InputFile, find_files
from rayapp.data.read.pieces import Piece, cut_into_pieces
from rayapp.data.read.reader import ExampleOptions, ReadOptions
from rayapp.data.read.transforms import Transform
from rayapp.data.read.writing import as_json
from rayapp.data.tokenize.chat_encoding import ChatEncoder
from rayapp.data.tokenize.chat_setup import load_encoder, read_template
from rayapp.errors import UserError
from rayapp.evaluation.task import ModelInfo, Predictor
from rayapp.models.fingerprints import model_fingerprint
from rayapp.pipeline.evaluating import examine, on_enough_gpus, start_worker
from rayapp.pipeline.locating import resolve_model
from rayapp.pipeline.scratch import current_scratch
from rayapp.pipeline.stored_tasks import with_progress
from rayapp.recipe.cluster import Cluster as ClusterSettings
from rayapp.recipe.functions import load_function
from rayapp.recipe.generation import Generation
from rayapp.recipe.objective_settings import CALL_KEYS
from rayapp.reporting.progress import Progress
from rayapp.runs.generated import Generated, GenerationFolder, part_name
from rayapp.runs.model_names import was_pretrained

# A part is what a kill loses, and its last rows run in a batch that is not full.
_FEWEST_PARTS, _MOST_BATCHES_IN_A_PART = 16, 16
# Less input than this is read before Ray starts, so that a mistake in it shows at once.
_DRIVER_BYTES = 4 << 20
_DECIDING_KEYS = {
    "n",
    "max_new_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "keep",
    "min_reward",
    "drop_truncated",
}
_WARNINGS = {
    "unread": "these fields hold text that is in no prompt: {}. Map one with columns.instruction=FIELD, or use a transform.",
    "left out": "the chat template leaves this out of prompts: {}. Name another with chat_template=chatml.",
}


def generate_files(
    model: str,
    settings: Generation,
    output: str,
    cluster_settings: ClusterSettings,
    overwrite: bool,
    local: bool,
    trust_remote_code: bool,
    progress: Progress,
) -> Generated:
    output = storage.lasting(output)
    files = find_files(settings.source.path, settings.source)
    folder = GenerationFolder(output, [*settings.source.path, *(file.uri for file in files)])
    resolve_model(model, trust_remote_code, progress.note)  # Says which step is the best.
    info = examine(model, trust_remote_code)
    settings = _resolved(settings, info)
    made_from = _made_from(settings, info)
    if not overwrite:
        folder.require_same(made_from)
    pieces = cut_into_pieces(files, [""] * len(files), _reading(settings, files))
    if not local:
        settings, info = _for_all_nodes(settings, info)
    work = storage.join(folder.work, uuid.uuid4().hex[:8])
    with connect(folder.work, local, progress.note, cluster_settings, runs=1) as cluster, _removing(work):
        staged = _stage(pieces, settings, info, work, cluster, progress)
        if not (prompts := sum(len(one.offsets) - 1 for one in staged.values())):
            raise UserError(f"{', '.join(settings.source.path)} holds no prompt.")
        batches = prompts // (_FEWEST_PARTS * settings.prompts_at_once)
        size = settings.prompts_at_once * min(max(1, batches), _MOST_BATCHES_IN_A_PART)
        made_from["input"] = storage.digest([one.digest for one in staged.values()])
        parts = list(parts_of(staged, folder.claim(made_from, size, overwrite)))
        start = functools.partial(start_worker, _completer, settings, info, cluster_settings.gpu_memory_limit)
        models = [info.location, *(one.model for one in settings.rewards.values() if one.model)]
        inputs = [*filter(storage.exists, models), parts[0].uri]
        result = _write(
            parts, folder, lambda some: on_enough_gpus(cluster, start, some, inputs, progress), progress
        )
    with suppress(OSError):
        storage.remove_folder(folder.work)
    _report(result, settings, progress)
    return result


def _resolved(settings: Generation, info: ModelInfo) -> Generation:
    """Decide whether to chat, read the template, find the reward models, and try the user's functions."""
    must_chat = bool(settings.chat or settings.keys_for_a_chat)
    may_chat = must_chat or (settings.chat is None and not was_pretrained(info.name))
    template = settings.chat_template and read_template(settings.chat_template)
    settings = settings.model_copy(update={"chat": may_chat, "chat_template": template})
    encoder = _encoder(settings, info)
    if must_chat and not encoder.tokenizer.chat:
        raise UserError(f"{info.name} has no chat template. Name one, as with chat_template=chatml.")
    if settings.tools.functions:
        from rayapp.objectives.tool_calls import CallFormat

        with _in_these_keys():
            CallFormat(encoder)
    rewards = dict(settings.rewards)
    for name, reward in rewards.items():
        if reward.function:
            load_function(reward.function)
        if reward.model:
            rewards[name] = reward.model_copy(
                update={"model": resolve_model(reward.model, info.trust_remote_code)}
            )
    return settings.model_copy(update={"chat": bool(encoder.tokenizer.chat), "rewards": rewards})


def _encoder(settings: Generation, info: ModelInfo) -> ChatEncoder:
    chat = bool(settings.chat), settings.chat_template, settings.template_arguments
    return load_encoder(info.tokenizer, info.trust_remote_code, *chat)


@contextmanager
def _in_these_keys() -> Iterator[None]:
    """The code that training shares names keys by their sections in a recipe, which `generate` does not have."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("train.grpo.tools", "tools")
        for key in "on_bad_record", "chat_template":
            message = message.replace(f"data.{key}", key)
        raise UserError(message) from None


def _made_from(settings: Generation, info: ModelInfo) -> dict[str, Any]:
    """What decides the records, besides the prompts. A function's code is left out, so that it can be mended."""
    rewards = {
        name: one.model_dump(exclude=set(CALL_KEYS), exclude_defaults=True)
        | ({"model": model_fingerprint(one.model)} if one.model else {})
        for name, one in settings.rewards.items()
    }
    tools = settings.tools.model_dump(include={"functions", "max_turns"})
    own = {"model": model_fingerprint(info.location), "reward": rewards, "tool": tools}
    return own | settings.model_dump(include=_DECIDING_KEYS)


def _for_all_nodes(settings: Generation, info: ModelInfo) -> tuple[Generation, ModelInfo]:
    shared = current_scratch().for_all_nodes
    rewards = {
        name: one.model_copy(update={"model": one.model and shared(one.model)})
        for name, one in settings.rewards.items()
    }
    info = replace(info, location=shared(info.location), tokenizer=shared(info.tokenizer))
    return settings.model_copy(update={"rewards": rewards}), info


def _reading(settings: Generation, files: list[InputFile]) -> ReadOptions:
    source, functions = settings.source, settings.tools.functions
    for file in (one for one in files if one.format in ("megatron", "ids")):
        raise UserError(f"{file.name} holds tokens, and prompts are text.")
    compared = {
        (one.numeric_answer or one.exact_match, bool(one.numeric_answer)) for one in settings.rewards.values()
    }
    examples = ExampleOptions(
        "prompts",
        tuple(sorted(source.columns.items())),
        source.system,
        tuple(sorted((field, numeric) for field, numeric in compared if field)),
        tools=as_json(tool_schemas(functions)).decode() if functions else None,
        chat=bool(settings.chat),
        objective="generate",
    )
    return ReadOptions(
        documents=source.documents,
        skip_bad_records=settings.on_bad_record == "skip",
        quotes=source.quotes,
        examples=examples,
        header=tuple(source.header),
        transform=Transform.named(source.transform) if source.transform else None,
    )


@contextmanager
def _removing(folder: str) -> Iterator[None]:
    try:
        yield
    finally:
        with suppress(OSError):
            storage.remove_folder(folder)


def _stage(
    pieces: list[Piece],
    settings: Generation,
    info: ModelInfo,
    work: str,
    cluster: Cluster,
    progress: Progress,
) -> dict[str, StagedPiece]:
    """Every prompt is checked before any is completed. Returns the pieces in order, by their files."""
    task, numbered = functools.partial(_stage_piece, settings, info, work), list(enumerate(pieces))
    if sum(piece.size for piece in pieces) <= _DRIVER_BYTES:
        results: Iterable[StagedPiece] = map(task, numbered)
    else:
        inputs = filter(storage.exists, (pieces[0].spans[0].file.uri, info.tokenizer))
        results = cluster.map(task, numbered, list(inputs))
    with _in_these_keys():
        staged = sorted(with_progress(results, "piece", len(pieces), progress), key=lambda one: one.number)
    notes = sum((one.notes for one in staged), Counter[str]())
    for kind, text in _WARNINGS.items():
        named = [(key.partition(":")[2], count) for key, count in notes.most_common() if key.startswith(kind)]
        if listed := ", ".join(f"{name!r} in {count:,}" for name, count in named[:5]):
            progress.note(f"Warning: {text.format(listed)}")
    if notes["column"]:
        progress.note(f"Warning: {notes['column']:,} records lack a field that 'columns' names.")
    if first := next((one.first_skipped for one in staged if one.first_skipped), None):
        progress.note(f"Warning: skipped {notes['skipped']:,} bad records. The first is {first}.")
    return {_staged_uri(work, one.number): one for one in staged}


def _staged_uri(work: str, number: int) -> str:
    return storage.join(work, f"{number}.prompts")


@storage.retrying
def _stage_piece(
    settings: Generation, info: ModelInfo, work: str, numbered: tuple[int, Piece]
) -> StagedPiece:
    number, piece = numbered
    assert piece.reading.examples
    # A completion that is under way when a tool answers must not meet the context's end.
    reserved = settings.max_new_tokens if settings.tools.functions else 1
    max_tokens = max(0, info.context_length - reserved) if info.context_length else 1 << 20
    reader = PromptReader(_encoder(settings, info), piece.reading.examples, max_tokens)
    return stage(number, piece, reader, _staged_uri(work, number))


def _write(
    parts: list[Part],
    folder: GenerationFolder,
    complete: Callable[[list[list[Part]]], Iterable[Any]],
    progress: Progress,
) -> Generated:
    """Write the parts that are missing. Only the driver writes, so no worker outlives a kill and adds one."""
    result, written = Generated(folder.uri, sum(part.prompts for part in parts)), set(folder.parts())
    for uri in (storage.join(folder.uri, name) for name in written):
        with storage.parsing(uri, "Delete it, and it is written again."):
            result.count(storage.read_bytes(uri))
    missing = [[part] for part in parts if part_name(part.first) not in written]
    done = result.prompts - sum(part.prompts for (part,) in missing)
    if done:
        progress.note(f"{done:,} of {result.prompts:,} prompts are done already.")
    if not missing:
        return result
    failures = 0
    progress.begin("prompt", result.prompts, done)
    for _, (completed,) in complete(missing):
        storage.write_bytes(storage.join(folder.uri, part_name(completed.part.first)), completed.lines)
        result.count(completed.lines)
        if completed.failures and not failures:
            progress.note(f"Warning: {completed.failures[0]}")
        done, failures = done + completed.part.prompts, failures + len(completed.failures)
        progress.advance(done)
    progress.end()
    if failures:
        progress.note(f"Warning: a reward failed for {failures:,} completions, which were not considered.")
    return result


def _completer(settings: Generation, info: ModelInfo, model: Any, _: Any) -> Predictor:
    from rayapp.evaluation.completing import Completer

    return Completer(settings, info, model, _encoder(settings, info))


def _report(result: Generated, settings: Generation, progress: Progress) -> None:
    progress.note(f"{result.records:,} records are in {result.folder}")
    if left_out := result.prompts - result.records:
        wanted = "two completions with different rewards" if settings.keep == "pairs" else "completion"
        warning = "Warning: " * (not result.records)
        progress.note(f"{warning}{left_out:,} of {result.prompts:,} prompts had no {wanted} to keep.")
    if result.truncated:
        progress.note(
            f"Warning: in {result.truncated:,} records every completion is cut off, and training on one teaches "
            "a model to stop there. Raise --max-new-tokens, or give drop_truncated=true."
        )
