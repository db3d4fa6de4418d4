import re

import pytest
import yaml
from jsonschema import Draft202012Validator

import rayapp
from rayapp.recipe import Draft, dump_recipe, load_recipe
from rayapp.recipe.hints import HINTS
from rayapp.recipe.languages import Study
from rayapp.recipe.loading import flat_keys, load_section, parse_yaml
from tests.helpers import LLAMA, ROOT

SCHEMA = rayapp.schema()
VALIDATOR = Draft202012Validator(SCHEMA)
SMALLEST = {"model": {"pretrained": "m"}, "data": {"sources": {"NAME": {"path": "p"}}}}


def keys_below(schema, prefix=""):
    """Each key's dotted path and schema. NAME stands for any name that the user chooses."""
    if "$ref" in schema:
        schema = SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]]
    for form in schema.get("anyOf", ()):
        yield from keys_below(form, prefix)
    if schema.get("additionalProperties") is False:
        for key, inner in schema["properties"].items():
            yield prefix + key, inner
            yield from keys_below(inner, f"{prefix}{key}.")
    elif isinstance(schema.get("additionalProperties"), dict):
        yield from keys_below(schema["additionalProperties"], f"{prefix}NAME.")


KEYS = dict(keys_below(SCHEMA))


def errors(content):
    return [f"{error.json_path}: {error.message}" for error in VALIDATOR.iter_errors(content)]


def nested(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


def test_it_is_a_valid_schema():
    Draft202012Validator.check_schema(SCHEMA)


def test_every_key_has_a_description():
    assert {"seed", "data.sources.NAME.column", "train.grpo.rewards.NAME.weight"} < KEYS.keys()
    assert [key for key, one in KEYS.items() if not one.get("description")] == []
    assert KEYS["train.batch_size"]["description"].startswith("Rows in a step")


def test_the_manual_lists_every_key_with_its_default():
    """A default that depends on other keys is null in the schema, and its cell begins with a word."""
    listed, prefix = [], ""
    for line in (ROOT / "docs/recipe.md").read_text("utf-8").splitlines():
        if heading := re.fullmatch(r"##+ (.+)", line):
            prefix = {"Top level": "", "A first recipe": None}.get(heading[1], f"{heading[1]}.")
        elif prefix is not None and (row := re.match(r"\| `(.+?)` \| (?:`(.+?)`)?", line)):
            listed.append((prefix + row[1], row[2] and parse_yaml(row[2], line)))
    defaults = {key: one.get("default") for key, one in KEYS.items()}
    defaults["train.grpo.rewards"] = {
        name: {
            key: value for key, value in one.items() if value != defaults[f"train.grpo.rewards.NAME.{key}"]
        }
        for name, one in defaults["train.grpo.rewards"].items()
    }
    assert dict(listed) == {key: None if value in ([], {}) else value for key, value in defaults.items()}
    assert len(listed) == len(defaults)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_are_valid(path):
    assert errors(parse_yaml(path.read_text("utf-8"), str(path))) == []


def test_the_recipes_in_the_manual_are_valid():
    pages = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if "ludwig" not in page.name)]
    blocks = [
        one for page in pages for one in re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.S)
    ]
    assert len(blocks) > 10
    for block in blocks:
        content = parse_yaml(block, "manual")
        if all(
            isinstance(one, dict) and "path" in one for one in content.values()
        ):  # Only sources are shown.
            content = {"sources": content}
        assert errors({"data": content} if "sources" in content else content) == [], block


def test_the_recipe_that_a_run_stores_is_valid():
    overrides = ["model.lora=true", "quantize=true", "evaluate.squad=s", "sweep.parameters.seed.grid=[1]"]
    assert errors(parse_yaml(dump_recipe(load_recipe(SMALLEST, overrides)), "stored")) == []


@pytest.mark.parametrize("section", sorted({key.rpartition(".")[0] for key in KEYS}))
def test_unknown_keys_are_rejected(section):
    assert errors(nested(f"{section}.unknown".lstrip("."), 1))


@pytest.mark.parametrize(
    "text",
    [
        "train: {objective: stf}",
        "train: {steps: 0}",
        "model: {attention: flash}",
        "model: {lora: 16}",
        "data: {sources: {a: {columns: {query: instruction}}}}",
        "cluster: {workers: many}",
    ],
)
def test_wrong_values_are_rejected(text):
    assert errors(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "data: {sources: 0.3 a 0.7 b, order: megatron, split: 98/2}",
        "data: {sources: {train_data_path: [1, a, 2, b], valid_data_path: c d, test_data_path: null}}",
        "data: {sources: {a: {path: p, weight: {0: 1, 8: 2}, columns: {output: 1, hint: null}}}}",
        "data: {sources: {2024: [p, q]}, split: [9, 0.5, 0.5]}",
        "train: {objective: grpo, grpo: {rewards: {a: {pattern: 42}}}}",
        "model: {pretrained: m, attention: org/kernel, trust_remote_code: true}",
        "sweep: {parameters: {train.steps: {integers: [1, 9, 2]}}}",
    ],
)
def test_shorthands_of_several_keys(text):
    content = SMALLEST | parse_yaml(text, "text")
    load_recipe(content)
    assert errors(content) == []


def test_whatever_the_loader_accepts_for_a_key_is_valid():
    """Apart from pydantic's reading of true as 1 and of 1 as true."""
    around = {
        "tokenizer": {"model": {"architecture": LLAMA}},
        "evaluate.squad": {"evaluate.squad.path": "p"},
        "evaluate.perplexity": {"evaluate.perplexity.path": "p"},
        "evaluate.custom.NAME": {"evaluate.custom.name": {"function": "a:b", "path": "p"}},
        "study": {"study.languages": ["reverse_full"]},
    }
    values = [None, True, False, -1, 0, 3, 0.5, "auto", "a:b", "0,1", [], ["a"], [2, 3], {}, {"a": "b"}]
    accepted = 0
    for key in KEYS:
        if key == "inherit" or key.startswith("train.objective_traits"):  # Neither reaches the sections.
            continue
        needed = next((more for start, more in around.items() if key.startswith(f"{start}.")), {})
        draft, path = Draft.read(SMALLEST).overridden(needed), key.replace("custom.NAME", "custom.name")
        for value in values:
            content = draft.overridden({path: value}).content
            try:
                loaded = load_recipe(
                    {name: one for name, one in content.items() if name != "study"}
                ).model_dump()
                if "study" in content:
                    loaded["study"] = load_section(Study, content["study"] or {}).model_dump()
            except rayapp.UserError:
                continue
            accepted += 1
            result = flat_keys(loaded).get(path)
            coerced = result == value and isinstance(result, bool) != isinstance(value, bool)
            assert coerced or not errors(content), (key, value)
    assert accepted > 2 * len(KEYS)


def test_each_hint_names_real_keys():
    real = KEYS.keys() | {f"model.architecture.{key}" for key in LLAMA}
    assert {ours for ours, _, _ in HINTS} - real == set()
    assert {key for _, _, note in HINTS for key in re.findall(r"[a-z]+\.[a-z_.]+", note)} - real == set()
    theirs = [name for _, names, _ in HINTS for name in names.split()]
    assert len(theirs) == len(set(theirs))
