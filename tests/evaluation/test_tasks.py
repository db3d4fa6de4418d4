import json
import math

import pytest
from typer.testing import CliRunner

import rayapp
from benchmarks.peers import lm_eval_tasks as peer
from rayapp.cli.commands import app
from tests.chats import make_model
from tests.crawls import page, reasons
from tests.tasks import write_tasks

NAMES = ["arc_easy", "winogrande", "lambada_openai", "mmlu_anatomy"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


def score(model, tasks, data, **options):
    return rayapp.eval_tasks(model, tasks, data=data, local=True, **options)[0]


@pytest.mark.parametrize(
    ("names", "shots", "length", "chat"),
    [
        ([*NAMES, "wikitext"], 0, 100, False),
        (NAMES, 2, 2048, False),
        (["arc_easy", "winogrande"], 2, 2048, True),
        (["gsm8k"], 2, 300, False),
    ],
    ids=["truncated", "shots", "chat", "generation"],
)
def test_answers_and_scores_are_lm_evals(chat_model, data, names, shots, length, chat):
    items = 2 if "gsm8k" in names else 5
    ours = score(chat_model, names, data, shots=shots, items=items, sequence_length=length, chat=chat)
    theirs = peer.evaluate(
        chat_model,
        data,
        dict.fromkeys(names, shots),
        {"max_length": length},
        limit=items,
        apply_chat_template=chat,
    )
    assert ours.predictions == {
        key: pytest.approx(one, abs=1e-3) for key, one in peer.answers(theirs).items()
    }
    for name, metrics in theirs["results"].items():
        expected = {
            key.removesuffix(",none"): value
            for key, value in metrics.items()
            if "," in key and "stderr" not in key
        }
        assert expected and {key: ours.scores[name][key] for key in expected} == pytest.approx(
            expected, rel=1e-3
        )
        assert (ours.scores[name]["items"], ours.scores[name]["shots"]) == (items, shots)
        assert ours.scores[name]["answer_bits_per_byte"] > 0


def test_the_right_answers_bits_per_byte(chat_model, data):
    result = score(chat_model, "arc_easy", data)
    with open(f"{data}/arc_easy/test.jsonl") as file:
        right = [" " + json.loads(line)["choices"]["text"][number % 4] for number, line in enumerate(file)]
    nats = -sum(result.predictions[f"arc_easy/{number}"][number % 4] for number in range(8))
    assert result.scores["arc_easy"]["answer_bits_per_byte"] == pytest.approx(
        nats / math.log(2) / len("".join(right))
    )


def test_the_command_compares_models_on_a_group(chat_model, data, tmp_path):
    int8 = rayapp.quantize(chat_model, tmp_path / "int8", local=True).folder
    arguments = [
        "eval",
        "tasks",
        chat_model,
        int8,
        "--tasks",
        "mmlu, lambada_openai",
        "-n",
        "6",
        "--data",
        data,
        "--local",
        "-o",
        str(tmp_path / "out"),
    ]
    shown = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert "mmlu lacks 55 of its tasks" in shown and "difference (95% interval)" in shown
    first, second = json.loads((tmp_path / "out/scores.json").read_text())["models"]
    assert first["mmlu"]["items"] == 12
    assert first["mmlu"]["acc"] == pytest.approx(
        (first["mmlu_anatomy"]["acc"] + first["mmlu_marketing"]["acc"]) / 2
    )
    for task, metric in ("mmlu", "acc"), ("mmlu", "answer_bits_per_byte"), ("lambada_openai", "perplexity"):
        found = second["differences"][f"{task}/{metric}"]
        assert (
            found["low"] <= found["difference"] == pytest.approx(second[task][metric] - first[task][metric])
        )


def test_a_task_file_of_ones_own(chat_model, data, tmp_path):
    config = {"task": "mine", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    config |= {
        "dataset_kwargs": {
            "data_files": {"test": f"{data}/mmlu/anatomy/test.jsonl"},
            "cache_dir": str(tmp_path),
        }
    }
    config |= {"doc_to_text": "{{question}}", "doc_to_choice": "choices", "doc_to_target": "answer"}
    (path := tmp_path / "mine.yaml").write_text(json.dumps(config))
    result = score(chat_model, [path, "arc_easy"], data)
    picks = [one.index(max(one)) for one in (result.predictions[f"mine/{number}"] for number in range(8))]
    assert result.scores["mine"]["acc"] == sum(pick == number % 4 for number, pick in enumerate(picks)) / 8

    path.write_text(json.dumps(config | {"unsafe_code": True}))
    with pytest.raises(rayapp.UserError, match="--allow-code"):
        score(chat_model, [path], data)
    assert score(chat_model, [path], data, allow_code=True).scores["mine"] == pytest.approx(
        result.scores["mine"]
    )


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ("humaneval", {}, "runs the code that the model writes"),
        ("piqa", {}, "has no folder for piqa"),
        ("absent.yaml", {}, "There is no task file"),
        ("arc_easy", {"shots": 50}, "Cannot make the prompts of arc_easy"),
        ("arc_easy", {"sequence_length": 4}, "A task's answer has"),
        ("gsm8k", {"sequence_length": 100}, "A task generates 256 tokens"),
        ("", {}, "names"),
    ],
)
def test_mistakes_are_named(chat_model, data, tasks, options, message):
    with pytest.raises(rayapp.UserError, match=message):
        score(chat_model, tasks, data, **options)


def test_another_split_is_never_scored_in_place_of_the_right_one(chat_model, tmp_path, capsys):
    data = write_tasks(tmp_path / "data")
    (tmp_path / "data/arc_easy/train.jsonl").rename(tmp_path / "data/arc_easy/validation.jsonl")
    assert score(chat_model, "arc_easy", data, shots=1, items=1).scores["arc_easy"]["shots"] == 1
    assert "has no train.jsonl, so the shots of arc_easy come from another split" in capsys.readouterr().out
    (tmp_path / "data/arc_easy/test.jsonl").unlink()
    with pytest.raises(rayapp.UserError, match="scored on the split test"):
        score(chat_model, "arc_easy", data)
    with pytest.raises(rayapp.UserError, match="has no chat template"):
        score(make_model(tmp_path / "base", template=None), "winogrande", data, chat=True)


def test_decontamination_takes_a_tasks_name(data, tmp_path):
    texts = [
        f"{page(100)} {page(3, 2)}",
        f"{page(101)} {page(53, 2)}",
    ]  # A scored item, and one for the shots.
    assert reasons(tmp_path, texts, {"decontaminate": {"files": ["arc_easy"], "data": data}}) == [
        "decontaminate",
        None,
    ]
    assert json.loads((tmp_path / "out/curation.json").read_text())["sources"]["web"]["contaminated"] == {
        "arc_easy": 1
    }
