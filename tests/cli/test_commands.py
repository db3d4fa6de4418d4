import json
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, cli, environment, jsonl, metrics, python, sentences

# Exits 99 if the command imported Ray or torch.
WITHOUT_HEAVY_IMPORTS = """
import atexit, os, sys
atexit.register(lambda: {"ray", "torch"} & set(sys.modules) and os._exit(99))
from rayapp.cli import main
main()
"""


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.setps=3", "Did you mean 'steps'"),
        ("data.sources.a.path=nothing/*.txt", "matches no file"),
        ("data.sources.a.column=body", "a.jsonl:1: there is no column 'body'"),
        ("model.architecture.hiden_size=3", "Did you mean 'hidden_size'"),
    ],
)
def test_a_mistake_exits_2_with_one_line_before_ray_or_torch_is_imported(recipe, override, message):
    done = python("-c", WITHOUT_HEAVY_IMPORTS, "train", recipe, override)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr


def test_peek_as_json_needs_neither(recipe, unbroken):
    done = python("-c", WITHOUT_HEAVY_IMPORTS, "peek", recipe, "--step", 3, "--json")
    assert done.returncode == 0
    shown = json.loads(done.stdout)
    assert shown["batch_hash"] == metrics(unbroken.folder)[2]["batch_hash"]
    assert {"source", "origins", "input_ids", "trained"} <= set(shown["rows"][0])


def test_documents_cannot_command_the_terminal(recipe, tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl([f"\x1b[2J [bold] {text}" for text in sentences(99)]), "utf-8")
    shown = cli("peek", recipe).stdout
    assert "\\x1b[2J [bold]" in shown
    assert "\x1b" not in shown
    assert "a.jsonl:" in shown


def test_plan_prints_shares_and_needs(recipe):
    shown = cli("plan", recipe).stdout
    assert all(part in shown for part in ("62.5%", "37.5%", "repeats", "39,840 parameters", "GiB"))


def test_a_wheel_trains_the_demo_outside_the_checkout(tmp_path):
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "rayapp", tmp_path / "rayapp")
    target, elsewhere = tmp_path / "installed", tmp_path / "elsewhere"
    options = "--no-deps", "--no-index", "--no-build-isolation", "--target", target
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, tmp_path], check=True, capture_output=True
    )
    elsewhere.mkdir()

    def installed(*arguments):
        variables = environment(PYTHONPATH=str(target))
        return subprocess.check_output(
            [target / "bin/rayapp", *arguments], cwd=elsewhere, env=variables, text=True
        )

    sources = {file.relative_to(ROOT) for file in (ROOT / "rayapp").rglob("*.py")}
    assert {file.relative_to(target) for file in (target / "rayapp").rglob("*.py")} == sources
    assert "held-out loss\ndocs" in installed("train", ROOT / "configs/demo.yaml", "train.steps=2", "--local")
    assert installed("generate", "runs/demo", "--prompt", "def ", "--max-new-tokens", "5").startswith("def ")
