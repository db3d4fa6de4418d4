"""Task files, data and models with which other tools have given wrong scores."""

import json
import statistics
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayapp
from rayapp.evaluation.harness.catalog import _entries
from rayapp.evaluation.harness.task import HarnessTask
from rayapp.recipe.evaluation import Tasks
from tests.chats import END, make_model, write_records

CHOOSING = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
WRITING = {"output_type": "generate_until", "doc_to_target": "question"}
ANIMALS = ["cat", "dog", "bird", "old cat"]


def items(count=6, **changes):
    return [{"question": f"{n} sees", "choices": ANIMALS, "answer": n % 4} | changes for n in range(count)]


@pytest.fixture
def task(tmp_path):
    def write(records, name="own", **keys):
        (tmp_path / name).mkdir(exist_ok=True)
        write_records(tmp_path / name / "test.jsonl", records)
        config = {"task": name, "test_split": "test", "doc_to_text": "{{question}}"} | (keys or CHOOSING)
        return write_config(tmp_path / f"{name}.yaml", config)

    return write


def write_config(path, config):
    path.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in config.items()))
    return path


@pytest.fixture
def score(chat_model, tmp_path):
    def run(*tasks, models=chat_model, **options):
        found = rayapp.eval_tasks(models, list(tasks), data=str(tmp_path), local=True, **options)
        return found if isinstance(models, list) else found[0]

    return run


def group(folder, members, **aggregate):
    config = {"group": "all", "task": members}
    if aggregate:
        config["aggregate_metric_list"] = [{"metric": "acc", **aggregate}]
    return write_config(folder / "all.yaml", config)


def test_an_item_among_its_own_shots_is_reported(task, score, capsys):
    score(task(items(4), **CHOOSING, validation_split="test", fewshot_split="test"), shots=3)
    assert "own answer" not in capsys.readouterr().out
    score(task(items(4)), shots=4)
    assert "4 of 4 items of own have their own answer among their shots" in capsys.readouterr().out


@pytest.mark.parametrize("answer", ["1", 4, -1])
def test_a_right_answer_that_is_none_of_the_choices(task, score, capsys, answer):
    keys = CHOOSING | {"doc_to_choice": ANIMALS}
    first = {"answer": "cat" if isinstance(answer, str) else 0}
    score(task(items(2, **first) + items(1, answer=answer), **keys))
    assert (
        f"1 of 3 items of own count as wrong for any model. The right answer of item 2 is {answer!r}"
        in capsys.readouterr().out
    )
    with pytest.raises(rayapp.UserError, match=r"right answer of item 0|Cannot load the task"):
        score(task(items(answer=answer), **keys))


def test_choices_in_one_string_are_not_taken_letter_by_letter(task, score):
    with pytest.raises(rayapp.UserError, match="choices of item 0 of own are no list"):
        score(task(items(choices=str(ANIMALS))))


def test_an_empty_answer_is_not_the_likeliest(task, score):
    with pytest.raises(rayapp.UserError, match="Item 2 of own has an empty answer"):
        score(task(items(2) + items(1, choices=["cat", ""]), **CHOOSING, target_delimiter=""))


def test_an_answer_that_ends_the_prompts_last_token_is_scored(task, score):
    records = items(1, question="the ca", choices=["t", "ts"])
    assert max(score(task(records, **CHOOSING, target_delimiter="")).predictions["own/0"]) < -1


def test_a_model_that_gives_nan_for_one_item_has_no_accuracy(task, score, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder := make_model(tmp_path / "model"))
    (token,) = AutoTokenizer.from_pretrained(folder).encode("~")
    model.get_input_embeddings().weight.data[token] = torch.nan
    model.save_pretrained(folder)
    with pytest.raises(rayapp.UserError, match="NaN"):
        score(task(items() + items(1, question="~")), models=folder)


def test_choices_are_shuffled_once_for_the_prompt_and_every_filter(task, score, tmp_path):
    (tmp_path / "shuffling.py").write_text(
        "import random\n"
        "def shuffled(_):\n"
        f"    choices = random.sample({ANIMALS}, 4)\n"
        "    return {'choices': choices, 'answer': choices.index('cat')}\n"
        "def docs(dataset):\n"
        "    return dataset.map(shuffled)\n"
    )
    filters = [{"name": name, "filter": [{"function": "take_first"}]} for name in "ab"]
    path = task(items(20, question="the"), **CHOOSING, filter_list=filters)
    path.write_text(path.read_text() + "process_docs: !function shuffling.docs\n")
    scores = score(path).scores["own"]
    assert scores["acc,a"] == scores["acc,b"] in (0, 1)  # The model has one favourite.


def test_two_tasks_of_one_name_are_refused(task, score, tmp_path):
    own = task(items())
    other = write_config(tmp_path / "other.yml", {"include": str(own), "doc_to_text": "Q: {{question}}"})
    for names in [own, other], [own, group(tmp_path, [{"task": "own", "num_fewshot": 2}])]:
        with pytest.raises(rayapp.UserError, match="Two different tasks are named own"):
            score(*names)
    assert score(own, group(tmp_path, ["own"])).scores["all"]["items"] == 6


def test_a_task_in_two_subgroups_is_reported(task, score, tmp_path, capsys):
    task(items()), task(items(3), "more")
    members = [{"group": "a", "task": ["own"]}, {"group": "b", "task": ["own", "more"]}]
    score(group(tmp_path, members, weight_by_size=True))
    assert "all has own more than once" in capsys.readouterr().out


def test_a_group_that_weighs_its_tasks_equally(task, score, chat_model, tmp_path):
    task(items(12)), task(items(5), "more")
    models = [chat_model, make_model(tmp_path / "second", seed=1)]
    first, second = score(group(tmp_path, ["own", "more"], weight_by_size=False), models=models)
    own, more, whole = (second.scores[name] for name in ("own", "more", "all"))
    assert whole["acc"] == pytest.approx(statistics.mean([own["acc"], more["acc"]]))
    assert whole["acc_stderr"] == pytest.approx((own["acc_stderr"] ** 2 + more["acc_stderr"] ** 2) ** 0.5 / 2)
    found = second.differences["all/acc"]
    assert found["low"] < found["difference"] == pytest.approx(whole["acc"] - first.scores["all"]["acc"])


def test_a_metric_that_a_group_does_not_aggregate_is_refused_before_training(task, tmp_path):
    task(items())
    loaded = HarnessTask(
        Tasks(names=[str(group(tmp_path, ["own"], weight_by_size=True))], data=str(tmp_path))
    )
    loaded.require_metric("train.keep_best", "all/acc")
    with pytest.raises(rayapp.UserError, match="all has no metric 'acc_norm'"):
        loaded.require_metric("train.keep_best", "all/acc_norm")


def test_a_tag_has_its_tasks_of_every_folder(tmp_path, monkeypatch):
    for name in "first", "second":
        (tmp_path / name).mkdir()
        write_config(tmp_path / name / "task.yaml", {"task": name, "tag": "both"})
    monkeypatch.setattr("rayapp.evaluation.harness.catalog._STOCK", tmp_path)
    for names in ["both"], ["first", "both"]:
        assert _entries(names)[0][-1].tags == {"first", "second"}


def test_a_model_scores_the_same_after_another(task, score, chat_model, tmp_path):
    path = task(items(), **CHOOSING, fewshot_split="test")
    _, second = score(path, models=[make_model(tmp_path / "first", seed=1), chat_model], shots=2)
    assert second.predictions == score(path, shots=2).predictions


def test_a_reply_ends_with_its_turn(task, score, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder := make_model(tmp_path / "model"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a"}], add_generation_prompt=True, tokenize=False
    )
    chain = [tokenizer.encode(one)[-1] for one in (prompt, "x", END, "y", "y")]
    for name, weight in model.named_parameters():  # Each token alone decides the next.
        weight.data *= not any(one in name for one in ("o_proj", "down_proj", "lm_head"))
    embeddings = model.get_input_embeddings().weight.data
    model.lm_head.weight.data.index_add_(0, torch.tensor(chain[1:]), embeddings[chain[:-1]])
    model.save_pretrained(folder)
    path = task(items(1), **WRITING, generation_kwargs={"max_gen_toks": 5})
    assert score(path, models=folder, chat=True).predictions == {"own/0": ["x"]}


def test_generation_options_count_or_are_refused(task, score):
    def texts(**options):
        path = task(items(3, question="the"), **WRITING, generation_kwargs={"max_gen_toks": 5} | options)
        return {one[0] for one in score(path).predictions.values()}

    assert len(texts(temperature=1)) == 3
    assert texts(temperature=1, top_k=1) == texts(temperature=1, do_sample=False) == texts()
    with pytest.raises(rayapp.UserError, match="own sets min_p, no_repeat_ngram_size"):
        texts(min_p=0.5, no_repeat_ngram_size=2)


def test_a_copy_of_a_split_is_not_scored_with_it(task, score, tmp_path):
    path, folder = task(items()), tmp_path / "own"
    write_records(folder / "test-old.jsonl", items(2))
    assert score(path).scores["own"]["items"] == 6
    write_records(folder / "test.ndjson", items())
    with pytest.raises(rayapp.UserError, match=r"test\.jsonl and test\.ndjson"):
        score(path)
    Path(folder, "test.jsonl").rename(folder / "test-00000-of-00002.jsonl")
    Path(folder, "test.ndjson").rename(folder / "test-00001-of-00002.jsonl")
    assert score(path).scores["own"]["items"] == 12


def test_a_missing_field_does_not_reach_a_prompt_unnoticed(task, score, capsys):
    score(task([*items(2, note="unused"), {"choices": ANIMALS, "answer": 0}]))
    shown = capsys.readouterr().out
    assert "test.jsonl:3 has no question" in shown and "note" not in shown
