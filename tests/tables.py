"""Small tables with targets that can be learnt, and Ludwig's verbs in this process."""

import csv
import json
import random
from pathlib import Path

import pandas as pd
import yaml

from rayapp.compat.ludwig.arguments import main

COLOURS = ["red", "green", "dark blue"]
WORDS = ["ant", "bee", "cat", "dog", "eel", "fox"]


def rows_of(count, seed=0):
    rng, rows = random.Random(seed), []
    for number in range(count):
        x, colour, flag = round(rng.uniform(-5, 5), 3), COLOURS[number % 3], rng.random() < 0.5
        words = rng.choices(WORDS, k=rng.randint(1, 3))
        point = [round(rng.random(), 3) for _ in range(2)]
        rows.append(
            {
                "x": x,
                "flag": flag,
                "colour": colour,
                "note": f"It is {colour}, {rng.choice(WORDS)}!",
                "words": " ".join(words),
                "point": " ".join(map(str, point)),
                "price": round(100 + 3 * x + 10 * flag, 3),
                "sign": "up" if x > 0 else "down",
                "label": colour.upper(),
                "animals": " ".join(sorted(set(words))),
                "swapped": " ".join(map(str, point[::-1])),
                "phrase": f"very {colour}",
            }
        )
    return rows


def write_csv(path, rows, **dialect):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def features(*specs):
    """Each is "name:type", or a whole feature."""
    return [
        dict(zip(("name", "type"), one.split(":"), strict=True)) if isinstance(one, str) else one
        for one in specs
    ]


def config_of(inputs, outputs, **sections):
    trainer = {"epochs": 3, "batch_size": 32, "learning_rate": 0.02} | sections.pop("trainer", {})
    return {
        "input_features": features(*inputs),
        "output_features": features(*outputs),
        "trainer": trainer,
    } | sections


SIMPLE = config_of(["x:number", "note:sequence"], ["label:category"])
EVERY_TYPE = config_of(
    [
        *("x:number", "flag:binary", "colour:category"),
        {
            "name": "note",
            "type": "text",
            "encoder": {"embedding_size": 8, "num_filters": 4, "num_fc_layers": 0},
        },
        {"name": "words", "type": "sequence", "encoder": {"embedding_size": 8}},
        {"name": "as_set", "column": "words", "type": "set", "encoder": {"embedding_size": 8}},
        {"name": "as_bag", "column": "words", "type": "bag", "encoder": {"embedding_size": 8}},
        {"name": "point", "type": "vector", "encoder": {"type": "passthrough"}},
    ],
    [
        {
            "name": "price",
            "type": "number",
            "preprocessing": {"normalization": "zscore"},
            "loss": {"weight": 2},
        },
        *("sign:binary", "label:category", "animals:set", "swapped:vector"),
        {"name": "phrase", "type": "text", "decoder": {"state_size": 16}},
        {
            "name": "tokens",
            "column": "colour",
            "type": "sequence",
            "decoder": {"state_size": 16, "cell_type": "lstm"},
        },
    ],
    trainer={"epochs": 40, "early_stop": -1, "validation_field": "combined"},
)


def ludwig(*arguments):
    main(list(map(str, arguments)))


def trained(folder, config, *flags, verb="experiment", data=None, name="one"):
    """Train in this process, and return the run's folder."""
    data = data or write_csv(folder / "data.csv", rows_of(120))
    named = ["--output_directory", folder, "--experiment_name", name]
    ludwig(verb, "-cs", yaml.safe_dump(config), "--dataset", data, *named, *flags)
    return folder / (name if verb == "hyperopt" else f"{name}_run")


def stored(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def statistics(run):
    return stored(run, "training_statistics"), stored(run, "test_statistics")


def predictions(folder):
    return pd.read_parquet(folder / "predictions.parquet")


def numbers_in(content, path=""):
    """All numbers in nested JSON by their paths, for `pytest.approx`."""
    if isinstance(content, dict | list):
        items = content.items() if isinstance(content, dict) else enumerate(content)
        return {key: one for name, value in items for key, one in numbers_in(value, f"{path}/{name}").items()}
    return {} if isinstance(content, str) else {path: content}
