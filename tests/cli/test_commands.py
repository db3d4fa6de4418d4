import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import rayapp
from rayapp.cli.commands import app
from tests.helpers import ROOT, environment, jsonl, metrics, python, sentences

# Runs each of its arguments as a command line. Exits 99 if any of them imported Ray or torch.
WITHOUT_HEAVY_IMPORTS = """
import json, sys
from rayapp.cli import main
statuses = set()
for arguments in sys.argv[1:]:
    sys.argv[1:] = json.loads(arguments)
    try:
        main()
    except SystemExit as ended:
        statuses.add(ended.code)
(status,) = statuses
sys.exit(99 if {"ray", "torch"} & set(sys.modules) else status)
"""


def without_heavy_imports(*commands):
    return python("-c", WITHOUT_HEAVY_IMPORTS, *(json.dumps(list(map(str, one))) for one in commands))


def output(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), prog_name="rayapp", catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


def command_paths(command, path=()):
    yield path
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_paths(inner, (*path, name))


@pytest.mark.parametrize("path", list(command_paths(typer.main.get_command(app))), ids=" ".join)
def test_every_command_has_short_and_long_help(path):
    assert f"usage: {' '.join(['rayapp', *path])}" in output(*path, "-h").lower()
    assert output(*path, "-h") == output(*path, "--help")


def test_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert output("--version") == f"rayapp {project['version']}\n"


def test_schema_prints_json():
    assert json.loads(output("schema")) == rayapp.schema()


def test_init_shows_the_recipe_and_the_next_command_without_ray_or_torch(recipe, tmp_path):
    made = tmp_path / "my first.yaml"
    done = without_heavy_imports(["init", tmp_path / "a.jsonl", "--output", made])
    assert done.returncode == 0
    assert done.stdout.startswith(made.read_text("utf-8"))
    assert done.stdout.endswith(f"rayapp train '{made}'\n")


def test_a_mistake_exits_2_with_one_line_before_ray_or_torch_is_imported(recipe):
    mistakes = {
        "train.setps=3": "Did you mean 'steps'",
        "data.sources.a.path=nothing/*.txt": "matches no file",
        "data.sources.a.column=body": "a.jsonl:1: there is no column 'body'",
        "model.architecture.hiden_size=3": "Did you mean 'hidden_size'",
    }
    done = without_heavy_imports(*(["train", recipe, override] for override in mistakes))
    assert done.returncode == 2
    for message, line in zip(mistakes.values(), done.stderr.splitlines(), strict=True):
        assert message in line


def test_peek_as_json_needs_neither(recipe, unbroken):
    done = without_heavy_imports(["peek", recipe, "--step", 3, "--json"])
    assert done.returncode == 0
    shown = json.loads(done.stdout)
    assert shown["batch_hash"] == metrics(unbroken.folder)[2]["batch_hash"]
    assert {"source", "origins", "input_ids", "trained"} <= set(shown["rows"][0])


def test_documents_cannot_command_the_terminal(recipe, tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl([f"\x1b[2J [bold] {text}" for text in sentences(99)]), "utf-8")
    shown = output("peek", recipe)
    assert "\\x1b[2J [bold]" in shown
    assert "\x1b" not in shown
    assert "a.jsonl:" in shown


def test_plan_prints_shares_and_needs(recipe):
    shown = output("plan", recipe)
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
    short = "train.steps=2", "train.eval_rows=2"
    assert "held-out loss\ndocs" in installed("train", ROOT / "configs/demo.yaml", *short, "--local")
    assert installed("generate", "runs/demo", "--prompt", "def ", "--max-new-tokens", "5").startswith("def ")


def test_status_needs_neither_ray_nor_torch_and_writes_nothing(unbroken):
    def files():
        return {file: file.stat().st_mtime_ns for file in Path(unbroken.folder).parent.rglob("*")}

    before = files()
    done = without_heavy_imports(["status", unbroken.folder, "--json", "--follow"])
    assert done.returncode == 0
    assert json.loads(done.stdout).items() >= {"state": "finished", "step": 12, "last_fault": None}.items()
    assert files() == before


def test_status_shows_the_default_storage(unbroken, monkeypatch):
    monkeypatch.chdir(Path(unbroken.folder).parent.parent)
    assert output("status").splitlines()[1].split()[:3] == ["tiny", "finished", "12/12"]
    assert [one["name"] for one in json.loads(output("status", "--json"))] == ["tiny"]
    assert "checkpoint 12" in output("status", "tiny")
    for wrong in (".", "tinny"):
        with pytest.raises(rayapp.UserError, match="folder"):
            output("status", wrong)
