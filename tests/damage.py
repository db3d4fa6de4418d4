"""Each kind of stored file, the ways to damage one, and a command that reads it. benchmarks/damage.py uses it too."""

import json
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import rayapp
from tests import tables
from tests.chats import chat_recipe, make_model, pairs
from tests.helpers import curve, make_project, rates, trial_rows


def _changed_byte(content, rng):
    place = rng.randrange(len(content))
    return content[:place] + bytes([content[place] ^ 1 << rng.randrange(8)]) + content[place + 1 :]


def _changed_digit(content, rng):
    place = rng.choice([place for place, byte in enumerate(content) if chr(byte) in "0123456789"] or [0])
    digit = rng.choice([one for one in b"123456789" if one != content[place]])
    return content[:place] + bytes([digit]) + content[place + 1 :]


def _zeroed(content, rng):
    start = rng.choice([place for place, byte in enumerate(content) if byte])
    return content[:start] + bytes(len(content[start : start + 512])) + content[start + 512 :]


def _rewriting(change):
    return lambda file, rng: file.write_bytes(change(file.read_bytes(), rng))


def _swap(file, rng):
    """With the file most like it: one in its folder with its ending, else its namesake next door, else any."""
    near = (
        [*file.parent.glob(f"*{file.suffix}")],
        [*file.parent.parent.glob(f"*/{file.name}")],
        [*file.parent.parent.rglob("*.json")],
    )
    content = file.read_bytes()
    others = (sorted(one for one in some if one.read_bytes() != content) for some in near)
    other = rng.choice(next(filter(None, others)))
    file.write_bytes(other.read_bytes())


WAYS = {
    "byte": _rewriting(_changed_byte),
    "digit": _rewriting(_changed_digit),
    "truncated": _rewriting(lambda content, rng: content[: rng.randrange(1, len(content) - 1)]),
    "emptied": _rewriting(lambda content, rng: b""),
    "zeroed": _rewriting(_zeroed),
    "appended": _rewriting(lambda content, rng: content + b"\0" + rng.randbytes(9) + b"\n"),
    "deleted": lambda file, rng: file.unlink(),
    "swapped": _swap,
}
_SHORT = {
    "train.steps": 4,
    "train.checkpoint_every": 1,
    "train.keep_checkpoints": 3,
    "train.eval_rows": 4,
    "model.architecture.num_hidden_layers": 1,
}


def _files(folder):
    return {
        file.name: file.read_bytes()
        for file in Path(folder).iterdir()
        if file.name != "rayapp_checksums.json"
    }


def _resuming(recipe, overrides):
    def command():
        result = rayapp.train(recipe, overrides, local=True)
        return result, curve(result.folder), _files(f"{result.folder}/model")

    run = Path(rayapp.train(recipe, overrides, local=True).folder)
    shutil.rmtree(max(run.glob("checkpoints/*")))
    shutil.rmtree(run / "model")
    for file in (run / "summary.json", *run.glob("metrics/0000000004.*")):
        file.unlink()
    return command


def _text(folder):
    return _resuming(make_project(folder), _SHORT)


def _watched(folder):
    resume = _text(folder)

    def command():
        status = rayapp.status(folder / _RUN)
        return status.state, status.step, status.loss, status.last_checkpoint, resume()

    return command


def _indexed(folder):
    return _resuming(make_project(folder), _SHORT | {"data.order": "megatron", "data.sources.b.weight": 1})


def _chats(folder):
    recipe = chat_recipe(folder, make_model(folder / "base"), pairs(16)) | {"name": "tiny"}
    recipe["train"] |= {"steps": 4, "checkpoint_every": 1, "keep_checkpoints": 3}
    return recipe


def _examples(folder):
    return _resuming(_chats(folder), {})


def _from_step(folder):
    recipe = _chats(folder)
    earlier = rayapp.train(recipe, {"name": "earlier"}, local=True).folder
    return _resuming(recipe, {"model.pretrained": f"{earlier}@3", "model.lora": {"rank": 2}})


def _prepared(folder):
    recipe, overrides = (
        make_project(folder),
        {"data.sources.b": {"path": "demo:sums", "column": "question", "weight": 1}},
    )

    def command():
        return rayapp.prepare(recipe, overrides, local=True), rayapp.peek(recipe, overrides, local=True)

    command()
    return command


def _finished(folder):
    (folder / "test.txt").write_text("the cat sees a dog")
    stages = {"quantize": {}, "evaluate": {"perplexity": {"path": str(folder / "test.txt")}}}
    recipe = _chats(folder) | stages
    recipe["model"]["lora"] = {"rank": 2}

    def command():
        result = rayapp.train(recipe, local=True)
        scores = [(one.model, one.scores["loss"]) for one in result.scores["perplexity"]]
        folders = [_files(f"{result.folder}/{name}") for name in ("model", "adapter", "quantized")]
        return result.tokens, result.steps, scores, curve(result.folder), folders

    command()
    return command


def _models(folder):
    rayapp.export(make_model(folder / "base"), folder / "plain")
    rayapp.quantize(folder / "plain", folder / "int8")
    return lambda: [rayapp.generate(folder / name, "the", max_new_tokens=3) for name in ("plain", "int8")]


def _sweep(folder):
    recipe, overrides = (
        make_project(folder),
        [rates(0.01, 0.001), "train.steps=4", "model.architecture.num_hidden_layers=1"],
    )
    rayapp.sweep(recipe, overrides, local=True)
    return lambda: trial_rows(rayapp.sweep(recipe, overrides, local=True).folder)


def _table(folder):
    config = tables.config_of(["x:number", "colour:category"], ["label:category"], trainer={"epochs": 1})
    run = tables.trained(folder, config, verb="train")

    def command():
        again = tables.trained(folder, config, verb="train", data=folder / "data.csv", name="again")
        tables.ludwig(
            "evaluate", "-m", run / "model", "--dataset", folder / "data.csv", "-od", folder / "out"
        )
        return json.dumps(
            [tables.stored(again, "training_statistics"), tables.stored(folder / "out", "test_statistics")]
        )

    return command


class Kind(NamedTuple):
    store: Callable
    """Fills a folder, and returns a command that reads it and gives all that the user gets."""
    pattern: str
    repaired: bool
    """Whether the command must succeed."""
    verified: str = ""
    """The folder of which `verify` must say something."""


_RUN = "runs/tiny"
KINDS = {
    "text-shard": Kind(_text, "runs/tokens/*.shard", True, _RUN),
    "tokenizer": Kind(_text, "runs/tokens/tokenizers/*/*", True, _RUN),
    "run": Kind(_text, f"{_RUN}/run.json", False, _RUN),
    "checkpoint": Kind(_text, f"{_RUN}/checkpoints/step-00000003-*/*.safetensors", True, _RUN),
    "checkpoint-marker": Kind(_text, f"{_RUN}/checkpoints/step-00000003-*/checkpoint.json", True, _RUN),
    "segment": Kind(_text, f"{_RUN}/metrics/*.jsonl", True, _RUN),
    "segment-checksum": Kind(_text, f"{_RUN}/metrics/*.json", True),
    "metrics": Kind(_text, f"{_RUN}/metrics.jsonl", True),
    "status": Kind(_watched, f"{_RUN}/status.json", True),
    "order": Kind(_indexed, "runs/tokens/*.order", True, _RUN),
    "example-shard": Kind(_examples, "runs/tokens/*.shard", True, _RUN),
    "rows": Kind(_examples, "runs/tokens/*.rows", True, _RUN),
    "base": Kind(_from_step, f"{_RUN}/bases/*/[cm]*", False, _RUN),
    "demo": Kind(_prepared, "runs/tokens/demo/*", True),
    "footers": Kind(_prepared, "runs/tokens/footers/*", True),
    "fingerprints": Kind(_prepared, "runs/tokens/fingerprints/*", True),
    "trained-tokenizer": Kind(_prepared, "runs/tokens/tokenizers/**/*.json", True),
    "summary": Kind(_finished, f"{_RUN}/summary.json", True),
    "stages": Kind(_finished, f"{_RUN}/stages.json", True),
    "scores": Kind(_finished, f"{_RUN}/scores/perplexity/scores.json", True, _RUN),
    "model": Kind(_finished, f"{_RUN}/model/model.safetensors", True, _RUN),
    "model-settings": Kind(_finished, f"{_RUN}/model/*config.json", True, _RUN),
    "adapter": Kind(_finished, f"{_RUN}/adapter/adapter_*", True, _RUN),
    "quantized": Kind(_finished, f"{_RUN}/quantized/*.safetensors", True, _RUN),
    "export": Kind(_models, "plain/[cmt]*", False, "plain"),
    "int8": Kind(_models, "int8/[cmt]*", False, "int8"),
    "sweep": Kind(_sweep, f"{_RUN}/sweep.json", False, _RUN),
    "trial": Kind(_sweep, f"{_RUN}/trials/*/trial.json", False, _RUN),
    "sweep-status": Kind(_sweep, f"{_RUN}/trials/sweep-status.json", True),
    "table-cache": Kind(_table, "data.*.*", True),
    "table-model": Kind(_table, "one_run/model/model_*", False, "one_run"),
}


class Stored:
    """A folder as `store` leaves it, and the result of its command when nothing is damaged."""

    def __init__(self, store, scratch):
        self._folder, self._copy = scratch / "folder", scratch / "copy"
        self._folder.mkdir()
        self._command = store(self._folder)
        shutil.copytree(self._folder, self._copy)
        self._expected = self._command()

    def restore(self):
        shutil.rmtree(self._folder)
        return shutil.copytree(self._copy, self._folder)

    def damage_and_run(self, kind, way, seed):
        """Returns whether the command succeeded."""
        self.restore()
        rng = random.Random(seed)
        file = rng.choice(sorted(self._folder.glob(kind.pattern)))
        WAYS[way](file, rng)
        if kind.verified:
            found = rayapp.verify(self._folder / kind.verified)
            assert found.problems or found.warnings, f"verify overlooks {file}"
        try:
            result = self._command()
        except rayapp.UserError as error:
            # A changed version cannot be told from a later release's, which is never overwritten.
            assert not kind.repaired or "Upgrade rayapp" in str(error), f"{file} was not repaired: {error}"
            return False
        assert result == self._expected, f"{file} changed the result"
        return True
