"""`generate` over files, in this process. tests/cluster runs it on Ray."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.json
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rayapp
from rayapp.cli.commands import app
from rayapp.data.chat.generated import Candidate, output_record
from rayapp.evaluation.completing import Completer
from rayapp.generation.generator import Generator
from rayapp.recipe.generation import Generation
from tests.chats import END, assistant, chat_recipe, make_model, refused, rows_of, shown, user, write_records
from tests.helpers import GPT2, WORDS

QUESTIONS = [{"id": n, "question": " ".join(WORDS[n : 2 * n + 1]), "answer": str(n)} for n in range(7)]
LONGER = {"own": {"function": f"{__name__}:length"}}


def length(completion, record):
    return len(completion)


def fails_at_five(completion, record):
    return 1 / (record["id"] - 5)


def written(folder):
    files = sorted(Path(folder).glob("*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


@pytest.fixture
def generate(chat_model, tmp_path):
    def run(records=QUESTIONS, output="out", model=chat_model, **options):
        path = write_records(tmp_path / "in.jsonl", records) if isinstance(records, list) else records
        rayapp.generate_files(model, path, tmp_path / output, local=True, **{"max_new_tokens": 6} | options)
        return written(tmp_path / output)

    return run


@pytest.fixture
def replying(monkeypatch):
    """Scripts the model. `reply` gets the prompt's text, and returns each completion's."""

    def script(model, reply):
        tokenizer = AutoTokenizer.from_pretrained(model)

        def generate(self, requests, *_):
            texts = [text for one in requests for text in reply(tokenizer.decode(one.prompt))]
            return [np.array(tokenizer.encode(text)) for text in texts]

        monkeypatch.setattr(Generator, "generate", generate)

    return script


def trained(tmp_path, model, objective="sft", **source):
    return list(map(shown, rows_of(chat_recipe(tmp_path, model, tmp_path / "out", objective, **source))))


def test_records_keep_their_order_and_depend_on_no_batching(generate, tmp_path, monkeypatch):
    records = generate([*QUESTIONS, QUESTIONS[0]], n=3)
    assert [{key: one[key] for key in QUESTIONS[0]} for one in records] == [*QUESTIONS, QUESTIONS[0]]
    assert len({text for one in records for text in one["completions"]}) == 24  # Also the repeated prompt's.
    assert generate([*QUESTIONS, QUESTIONS[0]], "seeded", n=3, seed=1) != records
    monkeypatch.setattr("rayapp.data.read.pieces.PIECE_BYTES", 2000)
    assert generate([*QUESTIONS, QUESTIONS[0]], "cut", n=3, batch_size=6) == records
    assert len(list(tmp_path.glob("cut/*.jsonl"))) > 3 and not (tmp_path / "cut/.work").exists()


def test_greedy_completions_are_those_of_single_prompts(generate, chat_model, tmp_path):
    (tmp_path / "in.txt").write_text("the old\n\nold the the\n")
    for chat in (True, False):
        alone = [
            rayapp.generate(chat_model, one, max_new_tokens=6, temperature=0, chat=chat)
            for one in ("the old", "old the the")
        ]
        records = generate(tmp_path / "in.txt", str(chat), temperature=0, chat=chat)
        assert [one["completions"] for one in records] == [[text] for text in alone]


def test_a_completion_ends_before_the_first_stop_string(generate):
    whole = [one["completions"][0] for one in generate(max_new_tokens=20)]
    stops = [whole[0][4:9], whole[1][:1], "e"]
    for text, record in zip(whole, generate(output="cut", max_new_tokens=20, stop=stops), strict=True):
        ends = [text.index(one) for one in stops if one in text]
        assert record["completions"] == [text[: min(ends, default=None)]]
        assert not ends or record["finish_reasons"] == ["stop"]


def test_a_stopped_job_resumes_at_another_batch_size(generate, chat_model, tmp_path, monkeypatch):
    failing = {"own": {"function": f"{__name__}:fails_at_five"}}
    with refused("raised ZeroDivisionError"):
        generate(n=2, batch_size=4, rewards=failing)
    assert [one["id"] for one in written(tmp_path / "out")] == [0, 1, 2, 3]
    failing["own"]["on_error"] = "skip"
    expected, firsts, complete = generate(output="whole", n=2, rewards=failing), [], Completer._complete
    monkeypatch.setattr(
        Completer, "_complete", lambda self, part: firsts.append(part.first) or complete(self, part)
    )
    assert generate(n=2, rewards=failing) == generate(n=2, rewards=failing) == expected
    assert firsts == [4, 6] and [one["id"] for one in expected] == [0, 1, 2, 3, 4, 6]


def test_no_other_job_mixes_in(generate, chat_model, tmp_path):
    model = shutil.copytree(chat_model, tmp_path / "model")
    first = generate(batch_size=1)
    assert generate(model=model) == first
    with refused("another seed"):
        generate(seed=1)
    with refused("another input"):
        generate(QUESTIONS[::-1])
    with refused("another model"):
        generate(model=make_model(model, seed=1))
    (tmp_path / "out/part-0000000003.jsonl").write_text('{"id": 3, "quest')
    with refused("part-0000000003.jsonl.*Delete it"):
        generate()
    assert generate(QUESTIONS[:2], overwrite=True) == first[:2]
    with refused("overlaps the input"):
        generate(tmp_path / "out", overwrite=True)
    with refused("holds files that `generate` did not write"):
        generate(output="model", overwrite=True)


def test_sft_and_dpo_train_on_the_new_replies_alone(generate, chat_model, tmp_path, replying, capsys):
    replying(chat_model, lambda _: [f"ab{END}", f"abc{END}", f"a{END}"])
    records = [
        {"prompt": "p", "completion": "gold", "label": False},
        {"instruction": "i", "output": "gold", "reasoning": "An old line of thought.", "system": "s"},
        {"messages": [user("u"), assistant("old"), user("v"), assistant("gold")]},
        {"prompt": [user("w")], "chosen": "gold", "rejected": "bad", "margin": "wide"},
        {"text": "t"},
    ]
    first = generate(records, n=3, rewards=LONGER, keep="pairs")[0]
    assert (first["prompt"], first["original_completion"], first["rewards"]) == ("p", "gold", [2, 3, 1])
    prompts = [
        "<user|p>|",
        "<system|s>|<user|i>|",
        "<user|u>|<assistant|old>|<user|v>|",
        "<user|w>|",
        "<user|t>|",
    ]
    prompts = [f"{one}<assistant|" for one in prompts]
    capsys.readouterr()
    assert trained(tmp_path, chat_model) == [f"{one}[abc>]" for one in prompts]
    assert trained(tmp_path, chat_model, "dpo") == [f"{one}[abc>] / {one}[a>]" for one in prompts]
    assert "Warning" not in capsys.readouterr().out
    again = generate(
        tmp_path / "out", "again", n=3, rewards={"same": {"exact_match": "answer"}}, on_bad_record="skip"
    )
    assert len(again) >= 2 and again[0]["original_completion"] == "gold"


def test_a_base_model_continues_a_table_s_questions(generate, tmp_path, replying):
    model = make_model(tmp_path / "base", template=None)
    replying(model, lambda _: [" 4<|endoftext|>", " 5<|endoftext|>"])
    table = {"question": ["2+2=", "2+3="], "answer": [4, 5], "at": [datetime.date(2020, 1, 2)] * 2}
    pd.DataFrame(table).to_parquet(tmp_path / "in.parquet")
    rewards = {"right": {"exact_match": "answer"}}
    assert (
        generate(tmp_path / "in.parquet", model=model, n=2, rewards=rewards, keep="pairs")[0]["at"]
        == "2020-01-02"
    )
    assert trained(tmp_path, model, "dpo") == ["2+2=[ 4$] / 2+2=[ 5$]", "2+3=[ 5$] / 2+3=[ 4$]"]
    with refused("in.jsonl:1: this prompt has several messages"):
        generate([{"prompt": "a", "system": "s"}], "chat", model=model)


def test_tools_are_run_and_their_turns_are_trained_on_as_calls(generate, tmp_path, replying):
    model = make_model(tmp_path / "model", GPT2 | {"n_positions": 1024})
    call = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
    replying(model, lambda text: [("It is 5" if "tool\n5" in text else call) + END])
    (record,) = generate(
        [{"prompt": "2+3?"}], model=model, max_new_tokens=200, tools={"functions": ["tests.tools:add"]}
    )
    assert record["completions"] == ["It is 5"]
    assert [one["role"] for one in record["completion"]] == ["assistant", "tool", "assistant"]
    (row,) = trained(tmp_path, model)
    assert "Adds." in row and row.endswith("</tool_call>>]|<tool|5>|<assistant|[It is 5>]")
    (listed,) = generate([{"prompt": "2+3?", "tools": record["tools"]}], "listed", model=model)
    assert listed["completions"] == [call] and listed["completion"] == record["completion"][:1]


def test_a_stop_string_in_the_last_token_is_no_truncation(generate, chat_model, replying):
    replying(chat_model, lambda _: ["a。", "the old", "b<|im_start|>", "c"])
    (record,) = generate(QUESTIONS[:1], n=4, stop=["。", "ld", "<|im_start|>"])
    assert record["completions"] == ["a", "the o", "b", "c"]
    assert record["finish_reasons"] == ["stop", "stop", "stop", "length"]


def test_a_column_has_one_type_if_it_had_one_in_the_input(generate, chat_model, tmp_path, replying):
    replying(chat_model, lambda _: [f"x{END}"])
    generate([{"prompt": "a", "system": "s"}, {"prompt": "b"}])
    assert pyarrow.json.read_json(tmp_path / "out/part-0000000000.jsonl")["prompt"].to_pylist() == ["a", "b"]
    assert trained(tmp_path, chat_model) == [
        "<system|s>|<user|a>|<assistant|[x>]",
        "<user|b>|<assistant|[x>]",
    ]


def test_a_model_that_overflows_on_the_way_writes_nothing(generate, tmp_path):
    folder = make_model(tmp_path / "model", GPT2 | {"n_positions": 100})
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.transformer.wpe.weight.data[70] = np.inf
    model.save_pretrained(folder)
    with refused("no numbers"):
        generate([{"prompt": "." * 68}], model=folder, chat=False)
    with refused("no numbers"):
        rayapp.generate(folder, "." * 68, temperature=0, chat=False)
    assert not written(tmp_path / "out")


def test_a_reward_model_scores_each_completion_with_its_prompt(generate, chat_model, tmp_path):
    judge = AutoModelForSequenceClassification.from_pretrained(chat_model, num_labels=1).eval()
    judge.save_pretrained(folder := shutil.copytree(chat_model, tmp_path / "judge"))
    (record,) = generate(QUESTIONS[:1], n=2, max_new_tokens=1, rewards={"judge": {"model": folder}})
    chats = [[*record["prompt"], assistant(text)] for text in record["completions"]]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, return_dict=False)
    expected = [judge(torch.tensor([one])).logits.item() for one in ids]
    assert record["rewards"] == pytest.approx(expected, abs=1e-4)


def selection(rewards, truncated=(), texts="abc", **settings):
    candidates = [Candidate(texts[n], texts[n], n in truncated, one) for n, one in enumerate(rewards)]
    settings = Generation(source={"path": "x"}, n=3, rewards=LONGER, **settings)
    record = output_record({}, "p", None, candidates, settings)
    return record and record["completion"] + record.get("rejected", "")


def test_which_completions_are_kept():
    assert selection([-2, -1, None]) == "b" and selection([None] * 3) is None
    assert selection([1, 1, 0], truncated=[0]) == "b" and selection([1, 1, 0], texts=" bc") == "b"
    assert selection([2, 1, 0], [0]) == "a" and selection([2, 1, 0], [0], drop_truncated=True) == "b"
    assert selection([0, -1, -1], min_reward=0) == "a" and selection([-2, -1, -1], min_reward=0) is None
    assert selection([1, 0, 2], keep="pairs") == "cb" and selection([1, 1, None], keep="pairs") is None
    assert selection([2, 1, 0], texts="aba", keep="pairs") == "ab"


def test_bad_records_are_found_before_any_work(generate, tmp_path, capsys):
    records = [{"prompt": "a"}, {"prompt": "old " * 9000}, {"prompt": " "}, {"query": "b"}, {"prompt": "c"}]
    with refused(r"in.jsonl:2: this prompt has [\d,]+ tokens.*set on_bad_record=skip"):
        generate(records)
    assert not written(tmp_path / "out")
    assert [one["prompt"] for one in generate(records, on_bad_record="skip")] == ["a", "c"]
    assert "skipped 3 bad records" in capsys.readouterr().out


def run(*arguments):
    app(["generate", *map(str, arguments)], standalone_mode=False)


def test_flags_keys_and_a_config_combine(generate, chat_model, tmp_path):
    (tmp_path / "in.csv").write_text("query,id\nthe old,1\n")
    (tmp_path / "keys.yaml").write_text("{seed: 3, n: 9, columns: {instruction: query}}")
    flags = [
        "-i",
        tmp_path / "in.csv",
        "-o",
        tmp_path / "cli",
        "-c",
        tmp_path / "keys.yaml",
        "-n",
        2,
        "--local",
    ]
    more = [
        "--reward",
        f"{__name__}:length",
        "rewards.length.weight=-1",
        "--max-new-tokens=6",
        "--stop",
        r"\n",
    ]
    run(chat_model, *flags, *more, "--temperature=1")
    rewards = {"own": LONGER["own"] | {"weight": -1}}
    expected = generate([{"question": "the old"}], seed=3, n=2, rewards=rewards, stop="\n", temperature=1)
    assert [one["rewards"] for one in written(tmp_path / "cli")] == [expected[0]["rewards"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-n 2", "-n needs --input"),
        ("-i a", "needs --output"),
        ("-i a b -o c", "repeat --input"),
        ("-i a -o c --keep pairs -n 2", "goes by rewards"),
        ("-i a -o c -n 2 --temperature 0", "are the same"),
        ("-i a -o c --no-chat --tool a:b", "is for a chat"),
        ("-i a -o c colums.prompt=a", "Did you mean 'columns'"),
        ("-i absent -o c", "^absent matches no file"),
    ],
)
def test_mistakes_in_the_command(arguments, message):
    with refused(message):
        run("model", *arguments.split())


def test_added_tokens_keep_their_accents(generate, tmp_path, replying):
    tokenizer = AutoTokenizer.from_pretrained(model := make_model(tmp_path / "model"))
    tokenizer.add_tokens(["größe", "đem", "é"])  # The last is also the vocabulary's name for a byte of 高.
    tokenizer.save_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model)
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    network.save_pretrained(model)
    replying(model, lambda _: [f"the größe đemđem 高{END}"])
    records = [{"question": "größe", "answer": "the größe đemđem 高"}]
    (one,) = generate(records, model=model, rewards={"same": {"exact_match": "answer"}})
    assert (one["completions"], one["rewards"]) == ([one["answer"]], [1])
    assert generate(records, "cut", model=model, stop="đem")[0]["completions"] == ["the größe "]
