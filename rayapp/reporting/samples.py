"""The text in a report: what a model wrote as it trained, and the start of each source."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rayapp import storage
from rayapp.data.megatron.order import IndexedSource
from rayapp.data.order.example_batches import ExampleReader
from rayapp.data.order.sources import Row
from rayapp.data.shards.corpus import TokenStream
from rayapp.data.tokenize.encoders import reference
from rayapp.errors import UserError
from rayapp.runs.folder import RunFolder

_SAMPLE_TOKENS = 120
_STEPS_SHOWN = 5
_LINES_SHOWN = 8
_CHARACTERS_SHOWN = 1000


class Reply(NamedTuple):
    step: int
    text: str
    reward: float | None


def read_replies(run: RunFolder, last_step: int) -> dict[str, list[Reply]]:
    """By prompt, the replies to `train.samples` and then GRPO's completions, at evenly spaced steps."""
    names = storage.list_names(run.path("samples"))
    replies: dict[str, list[Reply]] = {}
    for kind in ("replies", "step"):
        matches = filter(None, (re.fullmatch(rf"{kind}-(\d+)\.jsonl", name) for name in names))
        # A later file is of a step that was lost in a restart.
        files = [(int(match[1]), match[0]) for match in matches if int(match[1]) <= last_step]
        for index in np.linspace(0, len(files) - 1, min(len(files), _STEPS_SHOWN)).round():
            step, name = files[int(index)]
            uri = run.path("samples", name)
            lines = storage.read_bytes(uri).splitlines()[:_LINES_SHOWN]
            with storage.parsing(uri, "Delete it: training does not need it."):
                for sample in map(json.loads, lines):
                    reward = float(sample["reward"]) if "reward" in sample else None
                    reply = Reply(step, _shortened(sample["completion"]), reward)
                    replies.setdefault(_shortened(_prompt_text(sample["prompt"])), []).append(reply)
    return replies


def _prompt_text(prompt: str | list[dict[str, Any]]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message.get('content', '')}" for message in prompt)


def _shortened(text: str) -> str:
    """Keeps both ends: a prompt's question and a reply's answer come last."""
    half = _CHARACTERS_SHOWN // 2
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:half]} […] {text[-half:]}"


def read_source_samples(run: RunFolder) -> dict[str, str]:
    """Decode the start of one row of each source. Empty if the shards are not there."""
    recipe, corpus = run.frozen()
    samples: dict[str, str] = {}
    if not corpus.tokenizer.standalone:  # Decoding might run code that came with the folder.
        return samples
    with suppress(OSError, UserError):
        reader = ExampleReader(recipe, corpus, run.tokens_folder)
        for name, source in reader.order.sources.items():
            if source.validation_rows:
                row = reader.rows.validation(name, range(1))[0]
            elif isinstance(source, IndexedSource):
                stream = TokenStream(corpus.sources[name].train)
                row = Row(name, stream, 0, min(stream.tokens, recipe.data.sequence_length))
            else:
                row = source.train_row(0)
            ids = [token for one in reader.read_row(row).sequences for token in one.ids.tolist()]
            samples[name] = reference(corpus.tokenizer, run.tokens_folder).decode(ids[:_SAMPLE_TOKENS])
    return samples
