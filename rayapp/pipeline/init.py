"""`init`: write a first recipe for some files, small enough for a laptop."""

import glob
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

import yaml

from rayapp import storage
from rayapp.data.prepare.source_warnings import named_as_held_out
from rayapp.data.read.files import InputFile, find_files
from rayapp.errors import UserError, brief, first_few
from rayapp.pipeline.survey import KIND_NAMES, Sample, sample_files
from rayapp.recipe import load_recipe
from rayapp.recipe.loading import parse_yaml
from rayapp.recipe.objectives import Records, default_objective

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL_CONTEXT = 8192
_PRETRAINING_BATCH, _PRETRAINING_STEPS, _PRETRAINING_EPOCHS = 16, 500, 4
_EXAMPLE_BATCH, _EXAMPLE_STEPS, _NEW_TOKENS = 4, 50, 128
_LEARNING_RATES = {"conversations": "3e-4", "pairs": "2e-4", "labelled": "2e-4", "prompts": "1e-4"}
_OBJECTIVE_NOTES = {
    "conversations": "learns to write the replies",
    "pairs": "simpo, orpo and reward take pairs too",
    "labelled": "sft would learn from the good replies alone",
    "prompts": "rewards the model's own completions; sft would teach it the answers' text",
}
_COMMENT_COLUMN = 38


@dataclass
class _Source:
    """The paths that are read with the same settings."""

    column: str
    path: list[str] = field(default_factory=list)
    validation: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    tokens: int = 0
    """A low estimate, of the files to train on."""


def write_first_recipe(paths: Sequence[str], output: str) -> None:
    if not paths:
        raise UserError("Name the files, folders or globs that hold the data.")
    try:
        if storage.exists(output):
            raise UserError(f"{output} exists already. Remove it, or name another file with --output.")
        text = "".join(f"{line}\n" for line in _recipe_lines(paths, output))
        load_recipe(parse_yaml(text, output))
        if not storage.create(output, text.encode()):
            raise UserError(f"{output} was written by another program in the meantime.")
    except OSError as error:
        raise UserError(f"Cannot write {output}: {brief(error)}.") from None


def _recipe_lines(paths: Sequence[str], output: str) -> Iterator[str]:
    files = {path: find_files([path]) for path in paths}
    every_file = [file for found in files.values() for file in found]
    samples = sample_files(every_file)
    sources, kind = _sources(files, samples), samples[0].kind
    name = _slug(PurePath(output).stem)
    name += "-run" * (name.lower() == "tokens")  # The shards have that folder.

    yield f"# {_summary(every_file, samples)}"
    yield "# The settings suit a laptop. `rayapp schema` describes every key."
    yield _line(f"name: {_scalar(name)}", f"the run is kept in runs/{name}")
    source_lines = list(_source_lines(sources, output))
    if kind == "text" or kind == "tokens":
        yield from _pretraining_lines(samples, sources, source_lines)
    else:
        yield from _post_training_lines(kind, samples, sources, source_lines)


def _summary(files: list[InputFile], samples: list[Sample]) -> str:
    if samples[0].kind == "tokens":
        return f"Found Megatron's token files, with ids up to {max(one.highest_id for one in samples):,}."
    sizes = {file.uri: file.size for file in files}
    size = sum(sizes.values())
    amount = f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size:,} bytes"
    summary = f"Found {KIND_NAMES[samples[0].kind]}: {amount} in {len(sizes):,} file{'s' * (len(sizes) > 1)}"
    if any(one.file.format == "text" for one in samples):
        return f"{summary}."
    typical = statistics.median_high(length for one in samples for length in one.lengths)
    return f"{summary}. A typical record has roughly {typical:,} tokens."


def _sources(files: dict[str, list[InputFile]], samples: list[Sample]) -> list[_Source]:
    """Group the paths by their text column. Beside files named for training, those named `test` are held out."""
    by_uri, by_format = {one.file.uri: one for one in samples}, {one.file.format: one for one in samples}
    held_out = set(named_as_held_out(list(files)))
    sources: dict[str, _Source] = {}
    for path, found in files.items():
        own = [by_uri[file.uri] for file in found if file.uri in by_uri]
        alike = own or [by_format[file.format] for file in found if file.format in by_format]
        columns = sorted({one.column for one in alike if one.column}) or ["text"]
        if len(columns) > 1:
            raise UserError(
                f"The files in {path} hold their text in different columns: "
                f"{first_few(list(map(repr, columns)))}. Name the files of each apart, or with globs."
            )
        source = sources.setdefault(columns[0], _Source(columns[0]))
        if path in held_out:
            source.validation.append(path)
            continue
        source.path.append(path)
        source.samples += own
        source.tokens += sum(_tokens_in(file, by_uri.get(file.uri)) for file in found)
    return list(sources.values())


def _tokens_in(file: InputFile, sample: Sample | None) -> int:
    seen = sum(sample.lengths) if sample else 0
    return seen if sample and sample.complete else max(seen, file.size // 8)


def _source_lines(sources: list[_Source], output: str) -> Iterator[str]:
    yield "  sources:"
    for number, source in enumerate(sources, 1):
        paths = source.path or source.validation
        first = PurePath(paths[0])
        name = _slug(first.name.partition(".")[0] if len(paths) == 1 else first.parent.name)
        yield f"    {_scalar(name + f'-{number}' * (len(sources) > 1))}:"
        for key, listed in (("path", source.path), ("validation", source.validation)):
            if len(listed) == 1:
                yield f"      {key}: {_scalar(listed[0])}"
            elif listed:
                yield from [f"      {key}:", *(f"        - {_scalar(path)}" for path in listed)]
        if any(PurePath(storage.absolute(output)).is_relative_to(storage.absolute(path)) for path in paths):
            yield _line(f"      exclude: {_scalar(glob.escape(os.path.basename(output)))}", "this recipe")
        if source.column != "text":
            yield _line(f"      column: {_scalar(source.column)}", "the column with the most text")
        if others := sorted({f"{name!r:.40}" for one in source.samples for name in one.other_columns}):
            yield f"      # Not read: {first_few(others)}. If these are questions and replies, choose `objective: sft`"
            yield "      # and, in place of `column`, map them as in `columns: {instruction: ..., output: ...}`."


def _pretraining_lines(
    samples: list[Sample], sources: list[_Source], source_lines: list[str]
) -> Iterator[str]:
    tokens = [source.tokens for source in sources if source.path]
    # Every source needs a whole row, and a tokenizer that is trained on little text makes far fewer tokens of it.
    length = min(256, max(2, _power_of_two(min(tokens) // 32)))
    steps = _PRETRAINING_EPOCHS * sum(tokens) // (_PRETRAINING_BATCH * length)
    steps = min(_PRETRAINING_STEPS, max(10, steps))
    if samples[0].kind == "tokens":
        comment = "stands in for the tokenizer that made the files: name that one to generate text"
        yield _line(f'tokenizer: "null:{_highest_id(samples)}"', comment)
    else:
        yield _line("tokenizer: {train: {vocab_size: 4096}}", "or a hub name, such as openai-community/gpt2")
    yield "model:"
    yield _line("  architecture:", "a small Llama, trained from scratch")
    yield "    model_type: llama"
    yield "    hidden_size: 128"
    yield "    intermediate_size: 384"
    yield "    num_hidden_layers: 4"
    yield "    num_attention_heads: 4"
    yield "data:"
    yield _line(f"  sequence_length: {length}", "tokens in a row")
    yield from _split_lines(sources, "95,5,0" if sum(tokens) < 10_000_000 else "99,1,0")
    yield from source_lines
    yield "train:"
    yield _line(f"  steps: {steps}", "`rayapp plan` shows how often that sees the data")
    yield _line(f"  batch_size: {_PRETRAINING_BATCH}", "rows in a step")
    yield "  learning_rate: 6e-3"


def _highest_id(samples: list[Sample]) -> int:
    """A sample may miss the rarest tokens, so it gets a margin."""
    seen = max(1, *(one.highest_id for one in samples))
    return seen if all(one.complete for one in samples) else (int(seen * 1.02) // 1024 + 1) * 1024 - 1


def _post_training_lines(
    kind: Records, samples: list[Sample], sources: list[_Source], source_lines: list[str]
) -> Iterator[str]:
    lengths = sorted(length for one in samples for length in one.lengths)
    new_tokens = _NEW_TOKENS if kind == "prompts" else 0
    typical, long = (lengths[int(share * len(lengths))] + 64 + new_tokens for share in (0.5, 0.95))
    # Beyond 1024 tokens a laptop is slow, so only typical examples are sure to fit.
    length = min(_MODEL_CONTEXT, _power_of_two(max(typical, min(long, 1024))))
    count = sum(source.tokens for source in sources) / statistics.mean(lengths)
    has_turns = any(one.has_turns for one in samples)
    from_base = kind == "conversations" or not has_turns

    yield "model:"
    yield _line(f"  pretrained: {BASE_MODEL if from_base else CHAT_MODEL}", "a hub name, a folder or a run")
    if kind != "conversations":
        yield _line("  lora: true", "trains small adapters in place of all weights")
    yield "data:"
    if has_turns and (from_base or any(one.has_tools for one in samples)):
        yield _line("  chat_template: chatml", "remove this to use a chat model's own")
    fitting = sum(one + new_tokens <= length for one in lengths) / len(lengths)
    yield _line(
        f"  sequence_length: {length}", f"tokens in a row; roughly {fitting:.0%} of the examples fit whole"
    )
    yield from _split_lines(sources, "1,0,0" if count < 20 else "90,10,0" if count < 500 else "95,5,0")
    yield from source_lines
    yield "train:"
    yield _line(f"  objective: {default_objective(kind)}", _OBJECTIVE_NOTES[kind])
    if count > 2 * _EXAMPLE_STEPS * _EXAMPLE_BATCH:
        yield _line(f"  steps: {_EXAMPLE_STEPS}", "a first try; remove this to train for one epoch")
    else:
        yield "  # It trains for one epoch. Set `steps` or `epochs` for more."
    yield _line(f"  batch_size: {_EXAMPLE_BATCH}", f"{'pairs' if kind == 'pairs' else 'rows'} in a step")
    yield _line(f"  learning_rate: {_LEARNING_RATES[kind]}", "larger models need less")
    yield _line("  eval_rows: 16", "held-out rows that are scored")
    if kind == "prompts":
        reward = "numeric_answer" if all(one.numeric for one in samples) else "exact_match"
        yield "  grpo:"
        yield _line("    group_size: 4", "completions of each prompt")
        yield f"    max_new_tokens: {new_tokens}"
        yield "    rewards:"
        yield f"      correct: {{{reward}: answer}}"


def _split_lines(sources: list[_Source], split: str) -> Iterator[str]:
    if not all(source.validation for source in sources):
        yield _line(f'  split: "{split}"', "shares for training, validation and test")


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def _slug(name: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", name))[:40] or "data"


def _scalar(text: str) -> str:
    """Spell text so that every YAML reader takes it for that text, on one line."""
    if re.fullmatch(r"[A-Za-z/][\w./-]*", text, re.ASCII) and isinstance(yaml.safe_load(text), str):
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=float("inf")).rstrip()


def _line(setting: str, comment: str) -> str:
    return f"{setting:<{_COMMENT_COLUMN}}  # {comment}"
