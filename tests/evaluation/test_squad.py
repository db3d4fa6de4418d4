import json
from pathlib import Path

import pytest
import torch
import yaml
from typer.testing import CliRunner

import rayapp
from rayapp.cli.commands import app
from rayapp.data.read import formats
from rayapp.data.tokenize.tokenizer import load_pretrained
from rayapp.evaluation.squad import SquadTask, read_questions
from rayapp.generation.generator import Generator
from rayapp.models.inference import load_on_cpu
from rayapp.pipeline.evaluating import examine
from rayapp.recipe.evaluation import Squad
from tests.chats import chat_recipe, make_model, refused, rows_of, shared_data, shown, write_records
from tests.helpers import GPT2, LLAMA
from tests.squads import PROMPT, paragraphs, plain_replies, write_squad

GOLDEN_LENGTH = 190
WINDOWED = LLAMA | {"num_key_value_heads": 1, "sliding_window": 20}
ARCHITECTURES = {
    "llama": LLAMA,
    "gpt2": GPT2 | {"n_positions": 512},
    "mistral": WINDOWED | {"model_type": "mistral"},
    "gemma2": WINDOWED | {"model_type": "gemma2", "head_dim": 16, "tie_word_embeddings": False},
    "bloom": {"model_type": "bloom", "hidden_size": 32, "n_layer": 2, "n_head": 2},
    "mamba": {"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}
    | {"tie_word_embeddings": False},
}


@pytest.fixture
def squad(tmp_path):
    return write_squad(tmp_path / "squad.json")


def replies(model, path, **options):
    return rayapp.eval_squad(model, path, local=True, **{"max_new_tokens": 6} | options)[0].predictions


def prompts(model, path, **options):
    tokenizer = load_pretrained(model, False)
    batches = SquadTask(Squad(path=path, **options)).batches(examine(model, False), tokenizer, print)
    return {name: tokenizer.decode(request.prompt) for batch in batches for name, request in batch}


def loaded(folder, **settings):
    """The model, its predictor after it has probed the model, the task, and the task's one batch."""
    task, info = SquadTask(Squad(**settings)), examine(folder, False)
    model, tokenizer = load_on_cpu(folder, False), load_pretrained(folder, False)
    (batch,) = task.batches(info, tokenizer, print)
    predict = task.predictor(task.settings, info, model, tokenizer)
    predict([(name, request._replace(max_new_tokens=1)) for name, request in batch[:2]])
    return model, predict, task, batch


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_replies_are_those_of_generate_at_any_batch_size(tmp_path, squad, name):
    model = make_model(tmp_path / "model", ARCHITECTURES[name] | {"initializer_range": 0.4})
    expected = plain_replies(model, paragraphs(), 6)
    assert len(set(expected.values())) > 1
    assert bool(Generator(load_on_cpu(model, False)).continuous_columns) == (name != "mamba")
    for batch_size in (32, 3, 1)[: 1 if name == "mamba" else None]:
        assert replies(model, squad, batch_size=batch_size) == expected


def test_a_passage_is_computed_once(chat_model, tmp_path):
    questions = [
        {"id": str(number), "question": f"q{number}", "answers": [{"text": "a"}]} for number in range(6)
    ]
    path = write_squad(tmp_path / "long.json", [{"context": "the old " * 200, "qas": questions}])
    model, predict, _, batch = loaded(chat_model, path=path, max_new_tokens=1, batch_size=2)
    seen, length = [], len(batch[0][1].prompt)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    predict(batch)
    assert length < sum(seen) < 1.5 * length


@pytest.mark.parametrize(
    ("script", "expected", "calls"),
    [("\n\n x y \nz z z", "x y", 8), ("x<|endoftext|>y", "x", 2), ("Unanswerable.\n", "", 14)],
)
def test_a_reply_ends_at_its_first_line(chat_model, squad, script, expected, calls):
    model, predict, task, batch = loaded(chat_model, path=squad, questions=1)
    tokenizer = load_pretrained(chat_model, False)
    pieces = ["x", "<|endoftext|>", "y"] if "<" in script else script
    left = [tokenizer.encode(piece)[0] for piece in pieces]
    model.lm_head.register_forward_hook(
        lambda _, __, logits: (0 * logits).index_fill(2, torch.tensor(left.pop(0)), 1)
    )
    assert task.score(predict(batch)).predictions == {"0-0": expected}
    assert len(pieces) - len(left) == calls


def test_sampling_depends_on_the_seed_alone(chat_model, squad):
    greedy, drawn = replies(chat_model, squad), replies(chat_model, squad, do_sample=True)
    assert greedy != drawn != replies(chat_model, squad, do_sample=True, seed=1)
    assert drawn == replies(chat_model, squad, do_sample=True, batch_size=1)
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-6}):
        assert replies(chat_model, squad, do_sample=True, **narrow) == greedy


def test_prompts(chat_model, squad, tmp_path, capsys):
    first = paragraphs()[0]
    assert prompts(chat_model, squad, questions=1) == {"0-0": PROMPT.format(**first, **first["qas"][0])}
    assert len(prompts(chat_model, squad, questions=-1)) == 10
    assert sorted(prompts(chat_model, squad, first_question_only=True)) == ["0-0", "1-0", "2-0", "3-0"]

    asked = [{"id": "a", "question": "{context}?", "answers": [{"text": "yes"}]}]
    other = write_squad(tmp_path / "other.json", [{"context": "{question} " * 60, "qas": asked}])
    template = "{title}|{context}|{question}|"
    short = prompts(chat_model, other, template=template, sequence_length=60)["a"]
    assert short.startswith("T|{question} {q") and short.endswith("|{context}?|") and len(short) < 70
    assert "1 questions lose the end of their passage" in capsys.readouterr().out
    shown = prompts(chat_model, squad, template="{question}=", shots=1, shots_from=other)["0-0"]
    assert shown == "{context}?=yes\n\n" + first["qas"][0]["question"] + "="


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequence_length": 20}, "Even without its passage"),
        ({"top_k": 3}, "Set 'do_sample' too"),
        ({"template": "{passage} {question}"}, "a template holds"),
        ({"shots": 2}, "shots_from"),
        ({"shot": 2}, "Did you mean 'shots'"),
        ({"questions": -2}, "questions: should be greater than 0"),
    ],
)
def test_a_wrong_option(chat_model, squad, options, message):
    with refused(message):
        replies(chat_model, squad, **options)


def test_shots_never_give_away_a_scored_passage(chat_model, squad):
    with refused("has 0 on passages that are not scored"):
        replies(chat_model, squad, shots=1, shots_from=squad)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"data": [{"paragraphs": [{"qas": [{}]}]}]}', "bad.json:1: a SQuAD article has"),
        ('{"data": [{"paragraphs": []}', "not valid JSON"),
        ('{"data": [{"paragraphs": []}]}', "holds nothing"),
        ('[{"text": "a"}]', r"a SQuAD question has .*\(found: 'text'\)\.$"),
        ('[{"id": "x", "context": "c", "question": null, "answers": []}]', "in the question 'x', 'question'"),
        ('{"id": "x", "context": "c", "question": "q", "answers": []}' * 2, "two questions have the id 'x'"),
    ],
)
def test_a_bad_file(tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    with refused(message):
        read_questions(str(tmp_path / "bad.json"))


def test_other_ways_of_saving_give_the_same_questions(tmp_path, squad, monkeypatch):
    expected = read_questions(squad)
    rows = [one._asdict() | {"answers": {"text": one.answers, "answer_start": [0]}} for one in expected]
    assert read_questions(write_records(tmp_path / "hub.jsonl", rows)) == expected
    content = {"version": "1.1", "data": json.loads(Path(squad).read_text())["data"]}
    (tmp_path / "windows.json").write_text(json.dumps(content, indent=2), "utf-8-sig", newline="\r\n")
    monkeypatch.setattr(formats, "MAX_RECORD_CHARS", 1500)  # It is an article's limit, and not the file's.
    monkeypatch.setattr(formats._JsonWindow, "_READ_CHARS", 200)
    assert (tmp_path / "windows.json").stat().st_size > 3000
    assert read_questions(str(tmp_path / "windows.json")) == expected


def test_the_official_files_are_read_whole():
    first, second = (read_questions(str(shared_data(f"squad/dev-{name}.json"))) for name in ("v1.1", "v2.0"))
    assert (len(first), any(one.of_version_2 for one in first)) == (1571, False)
    assert (len(second), sum(not one.answers for one in second)) == (652, 341)


def test_a_squad_file_is_a_source_for_sft(tmp_path):
    asked = [
        {"id": "a", "question": "q", "answers": [{"text": "x"}, {"text": "y"}]},
        {"id": "b", "question": "r", "answers": [], "is_impossible": True},
    ]
    path = write_squad(tmp_path / "train.json", [{"context": "c", "qas": asked}])
    rows = rows_of(chat_recipe(tmp_path, make_model(tmp_path / "base", template=None), path))
    prompt = PROMPT.replace("\n", "|").format
    expected = {
        prompt(context="c", question="q") + "[x$]",
        prompt(context="c", question="r") + "[unanswerable$]",
    }
    assert set(map(shown, rows)) == expected


def test_sft_shortens_a_long_passage_and_keeps_its_question(tmp_path, capsys):
    asked = [{"id": "a", "question": "q", "answers": [{"text": "x"}]}]
    listed = [{"context": context, "qas": asked} for context in ("c", "1234567890" * 50)]
    recipe = chat_recipe(
        tmp_path, make_model(tmp_path / "base"), write_squad(tmp_path / "train.json", listed)
    )
    short, long = sorted(rows_of(recipe, {"data.sequence_length": 150}), key=lambda row: len(row.input_ids))
    assert len(long.input_ids) == 150
    kept = ("1234567890" * 50)[: 151 - len(short.input_ids)]
    assert shown(long) == PROMPT.replace("\n", "|").format(context=kept, question="q") + "[x$]"
    assert "end of the passage in 1 examples" in "".join(capsys.readouterr())


def test_two_models_side_by_side(chat_model, tmp_path):
    listed, other = paragraphs(), make_model(tmp_path / "other", seed=1)
    said = replies(chat_model, write_squad(tmp_path / "squad.json"))
    for one in (one for paragraph in listed for one in paragraph["qas"]):
        one["answers"] = [{"text": said[one["id"]]}]
    path, output = write_squad(tmp_path / "squad.json", listed), tmp_path / "scores"
    flags = ["-s", path, "--max-new-tokens=6", "--local", "--output", str(output)]
    printed = (
        CliRunner().invoke(app, ["eval", "squad", chat_model, other, *flags], catch_exceptions=False).stdout
    )
    first, second = json.loads((output / "scores.json").read_text())["models"]
    assert (first["exact_match"], second["exact_match"]) == (100, 0)
    assert second["differences"]["exact_match"] == {"difference": -100, "low": -100, "high": -100}
    assert "-100.00 (-100.00 to -100.00)" in printed
    assert json.loads((output / first["folder"] / "predictions.json").read_text()) == said


@pytest.fixture(scope="module")
def replies_to_the_end(chat_model, tmp_path_factory):
    squad = write_squad(tmp_path_factory.mktemp("squad") / "squad.json")
    return replies(chat_model, squad, questions=5, sequence_length=GOLDEN_LENGTH, max_new_tokens=None)


@pytest.mark.parametrize(
    "kind", ["LlamaForCausalLM", "ParallelLlamaForCausalLM", "T5ForConditionalGeneration"]
)
def test_golden_sticks_config(chat_model, squad, replies_to_the_end, tmp_path, kind):
    settings = {
        "batch_size": 2,
        "seq_length": GOLDEN_LENGTH,
        "do_sample": False,
        "top_k": 3,
        "top_p": 1,
        "pad_token_id": 0,
    }
    config = {
        "load_checkpoint": f"{chat_model}/model.safetensors",
        "model": {"arch": {"type": kind}, "model_config": settings},
        "processor": {"tokenizer": {"vocab_file": f"{chat_model}/tokenizer.json"}},
    }
    (tmp_path / "llama.yaml").write_text(yaml.safe_dump(config))
    flags = ["-c", str(tmp_path / "llama.yaml"), "-s", squad, "-n", "5", "--local", "-o", str(tmp_path)]
    done = CliRunner().invoke(app, ["eval", "squad", *flags])
    if kind.startswith("T5"):
        assert kind in str(done.exception) and "ParallelLlamaForCausalLM" in str(done.exception)
        return
    assert not done.exception
    lines, scores = done.stdout.splitlines(), json.loads((tmp_path / "scores.json").read_text())
    assert [line for line in lines if "count" in line] == [
        f"Dataset count: {number}/3" for number in (1, 2, 3)
    ]
    assert lines[-2:] == [f"EMF1: {{'F1': {scores['f1']}, 'Em': {scores['exact_match']}}}", "Evaluate Over!"]
    assert json.loads((tmp_path / "predictions.json").read_text()) == replies_to_the_end


def test_a_config_cannot_name_weights_that_would_be_passed_over(tmp_path, squad):
    (tmp_path / "tuned.safetensors").touch()
    (tmp_path / "c.yaml").write_text(f"load_checkpoint: {tmp_path}/tuned.safetensors")
    done = CliRunner().invoke(app, ["eval", "squad", "-c", str(tmp_path / "c.yaml"), "-s", squad, "--local"])
    assert "would be passed over" in str(done.exception)


def test_ids_may_be_numbers_from_zero(tmp_path):
    records = [{"id": number, "context": "c", "question": "q", "answers": ["a"]} for number in range(3)]
    assert [one.id for one in read_questions(write_records(tmp_path / "q.jsonl", records))] == ["0", "1", "2"]


@pytest.mark.parametrize("kind", ["BertForQuestionAnswering", "T5ForConditionalGeneration", "LlamaModel"])
def test_what_cannot_generate_is_named(tmp_path, squad, kind):
    import transformers

    folder, model_class = make_model(tmp_path / "model"), getattr(transformers, kind)
    sizes = {key: value for key, value in LLAMA.items() if key != "model_type"}
    model_class(model_class.config_class(**sizes, vocab_size=400, d_ff=8)).save_pretrained(folder)
    with refused("lacks lm_head.weight" if kind == "LlamaModel" else kind):
        replies(folder, squad)


@pytest.mark.parametrize(
    ("context", "warns"), [("这座小城坐落在河边。", True), ("The town lies on a river.", False)]
)
def test_text_without_spaces_is_warned_of(chat_model, tmp_path, capsys, context, warns):
    record = {"id": "1", "context": context, "question": "Where?", "answers": {"text": [context[:2]]}}
    (tmp_path / "one.jsonl").write_text(json.dumps(record))
    rayapp.eval_squad(chat_model, tmp_path / "one.jsonl", max_new_tokens=1, local=True)
    assert ("1 of 1 questions are on text without spaces" in capsys.readouterr().out) == warns
