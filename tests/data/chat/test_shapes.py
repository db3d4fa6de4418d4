"""Every shape of record, through to the tokens that are trained."""

import csv
import json

import pyarrow.parquet
import pytest

import rayapp
from rayapp.data.chat import record_shapes
from rayapp.data.chat.examples import parse_record
from rayapp.data.read.reader import ExampleOptions
from tests.chats import assistant, chat_recipe, refused, rows_of, shown, user, write_records

Q, A, B = user("q"), assistant("a"), assistant("b")
ASKED = "<user|q>|<assistant|"
QA, PAIR = f"{ASKED}[a>]", f"{ASKED}[a>] / {ASKED}[b>]"
CALL = '[<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>>]|<tool|r>|<assistant|[a>]'


def old(role, text, key="value"):
    return {"from": role, key: text}


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [Q, assistant(None, tool_calls=[call]), {"role": "tool", "tool_call_id": "1", "content": "r"}, A]


def typed(role, *parts, **more):
    """As LLaMA-Factory writes a message."""
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts], **more}


TYPED_Q = typed("user", ("text", "q"), loss_weight=0.0)
SHAPES = {
    "sft": [
        ({"messages": [Q, A], "tools": None, "prompt": None}, QA),
        ({"messages": [{"role": "developer", "content": "s"}, Q, A, user("more")]}, f"<system|s>|{QA}"),
        ({"messages": [Q, assistant("x", weight=0), Q, A]}, f"{ASKED}x>|{QA}"),
        ({"messages": [Q, A | {"loss_weight": 0.0}, Q, A | {"loss_weight": 1.0}]}, f"{ASKED}a>|{QA}"),
        ({"messages": [Q, A | {"train": True}, Q, A | {"train": "false", "weight": 1}]}, QA),
        ({"messages": [Q | {"train": True}, A]}, "<user|[q>]|<assistant|[a>]"),
        ({"prompt": [Q, B, Q, A | {"weight": 1}, Q], "completion": [A]}, f"{ASKED}b>|{QA}|{QA}"),
        ({"messages": [Q], "response": "a", "functions": ["main"], "instances": 2}, QA),
        (
            {"messages": [Q, A], "functions": [{"name": "f"}]},
            '<system|You can call these tools:|{"name": "f"}>|' + QA,
        ),
        ({"messages": calling(json.dumps('{"x": 1}'))}, ASKED + CALL),
        (
            {
                "messages": [
                    TYPED_Q,
                    typed(
                        "assistant", ("tool_call", '{"name": "f", "arguments": {"x": 1}}'), loss_weight=1.0
                    ),
                    typed("tool", ("text", "r"), loss_weight=0.0),
                    typed("assistant", ("text", "a"), loss_weight=1.0),
                ]
            },
            ASKED + CALL,
        ),
        (
            {
                "messages": [
                    Q,
                    assistant("", function_call={"name": "f", "parameters": {"x": 1}}),
                    old("function", "r"),
                    A,
                ]
            },
            ASKED + CALL,
        ),
        ({"messages": [Q, A, Q, A]}, f"{QA}|{QA}"),
        ({"messages": [Q, assistant("")]}, f"{ASKED}[>]"),
        ({"messages": [user([{"type": "text", "text": "q"}, {"type": "text", "text": ""}]), A]}, QA),
        ({"messages": calling({"x": 1})}, ASKED + CALL),
        ({"messages": calling('{"x": 1}')}, ASKED + CALL),
        ({"messages": [old("human", "q", "content"), old("assistant", "a", "content")]}, QA),
        (
            {"conversations": [old("human", "q"), old("gpt", "a")], "system": "s", "tools": "[]"},
            f"<system|s>|{QA}",
        ),
        (
            {
                "conversations": [
                    old("human", "q"),
                    old("function_call", '{"name": "f", "arguments": {"x": 1}}'),
                    old("observation", "r"),
                    old("gpt", "a"),
                ],
                "tools": '[{"name": "f"}]',
            },
            '<system|You can call these tools:|{"name": "f"}>|' + ASKED + CALL,
        ),
        ({"instruction": "q", "input": "", "output": "a", "text": "all of it"}, QA),
        (
            {"instruction": "q", "input": "i", "output": "a", "history": [["q", "a"]]},
            f"{QA}|<user|q|i>|<assistant|[a>]",
        ),
        ({"instruction": "q", "context": "i", "response": "a"}, "<user|q|i>|<assistant|[a>]"),
        ({"input": "q", "output": "a", "label": 0}, QA),
        ({"prompt": "q", "completion": '{"value": 1}'}, 'q[{"value": 1}$]'),
        ({"Question": "q", "Answer": "a"}, QA),
        ({"prompt": [Q, B, Q], "completion": [A]}, f"{ASKED}b>|{QA}"),
        ({"prompt": "the cat", "completion": " sees"}, "the cat[ sees$]"),
        ({"prompt": "the ", "completion": "cat<|endoftext|>"}, "the [cat$]"),
        ({"prompt": "q", "chosen": [Q, B], "rejected": [Q, A], "messages": [Q, A]}, QA),
        ({"conversations": [Q], "chosen": A, "rejected": B}, QA),
        ({"text": "a\u2028dog"}, "$[a\u2028dog$]"),
    ],
    "dpo": [
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, PAIR),
        ({"prompt": "q", "chosen": " a", "rejected": " b"}, "q[ a$] / q[ b$]"),
        ({"chosen": [Q, A], "rejected": [Q, B]}, PAIR),
        (
            {"input": {"messages": [Q], "tools": []}, "preferred_output": [A], "non_preferred_output": [B]},
            PAIR,
        ),
        (
            {
                "input": json.dumps({"messages": [Q]}),
                "preferred_output": json.dumps([A]),
                "non_preferred_output": json.dumps([B]),
            },
            PAIR,
        ),
        (
            {
                "chosen_messages": [TYPED_Q, A],
                "rejected_messages": [TYPED_Q, typed("assistant", ("text", "b"))],
            },
            PAIR,
        ),
        ({"chosen": [Q, A], "rejected": [Q, A, Q, B]}, f"{QA} / {QA}|{ASKED}[b>]"),
        ({"chosen": [Q, B, Q, A], "rejected": [Q, B, Q, B]}, f"{ASKED}b>|{QA} / {ASKED}b>|{ASKED}[b>]"),
        ({"chosen": "it is open", "rejected": "it is oak"}, "it is[ open$] / it is[ oak$]"),
        ({"chosen": "at noon", "rejected": "at noon or not"}, "at noon[$] / at noon[ or not$]"),
        ({"chosen": "cat", "rejected": "dog"}, "$[cat$] / $[dog$]"),
        ({"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b "}, PAIR),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "score_chosen": 8}, PAIR),
        ({"context": [old("human", "q")], "chosen": [old("assistant", "a")], "rejected": [B]}, PAIR),
        (
            {"conversations": [old("human", "q")], "chosen": old("gpt", "a"), "rejected": old("gpt", "b")},
            PAIR,
        ),
        ({"instruction": "q", "input": "", "output": "x", "chosen": "a", "rejected": "b"}, PAIR),
        ({"input": "q", "chosen": "a", "rejected": "b"}, PAIR),
        (
            {"system": "s", "prompt": "q", "chosen": "a", "rejected": "b"},
            f"<system|s>|{QA} / <system|s>|{ASKED}[b>]",
        ),
        ({"prompt": json.dumps([Q]), "chosen": json.dumps([A]), "rejected": json.dumps(B)}, PAIR),
    ],
    "reward": [({"prompt": [Q], "chosen": [A], "rejected": [B], "margin": 2}, f"{QA}| / {ASKED}[b>]|")],
    "kto": [
        ({"prompt": [Q], "completion": A, "label": True}, QA),
        ({"prompt": "q", "completion": " a", "label": 0}, "q[ a$]"),
        ({"messages": [Q, B, Q, A], "label": "FALSE"}, f"{ASKED}b>|{QA}"),
    ],
    "grpo": [
        ({"prompt": [Q], "gt_answer": 1}, ASKED),
        ({"messages": [Q, A]}, ASKED),
        ({"question": "q", "answer": "#### 1"}, ASKED),
        ({"prompt": "the cat"}, "the cat"),
    ],
}


@pytest.mark.parametrize("objective", SHAPES)
def test_all_shapes_can_share_one_file(tmp_path, chat_model, objective):
    records, expected = zip(*SHAPES[objective], strict=True)
    assert list(map(shown, rows_of(chat_recipe(tmp_path, chat_model, records, objective)))) == list(expected)


def test_kto_makes_two_rows_of_a_pair(tmp_path, chat_model):
    rows = rows_of(chat_recipe(tmp_path, chat_model, [{"chosen": [Q, A], "rejected": [Q, B]}], "kto"))
    assert {row.passages[0].kind: shown(row) for row in rows} == {
        "desirable": QA,
        "undesirable": f"{ASKED}[b>]",
    }


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_each_instance_of_an_instruction_is_an_example(tmp_path, chat_model, objective):
    records = [
        {"instruction": "q", "instances": [{"input": "", "output": "a"}, {"input": "i", "output": "b"}]},
        {"instruction": "q", "instances": {"input": ["j"], "output": ["c"]}},
        {"instruction": "q", "instances": []},
    ]
    replies = ["[a>]", "[b>]", "[c>]"] if objective == "sft" else [""] * 3
    assert set(map(shown, rows_of(chat_recipe(tmp_path, chat_model, records, objective)))) == {
        f"<user|{asked}>|<assistant|{reply}"
        for asked, reply in zip(["q", "q|i", "q|j"], replies, strict=True)
    }


def test_verls_ground_truth_is_the_answer():
    record = {"prompt": [Q], "reward_model": {"style": "rule", "ground_truth": "72"}, "extra_info": {"n": 3}}
    example_options = ExampleOptions("prompts", answers=(("answer", True), ("extra_info.n", True)))
    (parsed,) = parse_record(record, example_options)
    assert parsed.example.metadata["record"] == record | {"answer": "72"}


def test_a_column_may_be_a_dotted_path(tmp_path, chat_model, capsys):
    records = [
        {"input": {"ask": "q"}, "replies": [{"text": "a"}]},
        {"input.ask": "q", "replies": json.dumps([{"text": "a"}])},
    ]
    columns = {"instruction": "input.ask", "output": "replies.0.text"}
    assert list(map(shown, rows_of(chat_recipe(tmp_path, chat_model, records, columns=columns)))) == [QA, QA]
    assert "Warning" not in capsys.readouterr().err


def test_sft_leaves_out_undesirable_replies(tmp_path, chat_model):
    records = [{"messages": [Q, A], "label": True}, {"messages": [Q, B], "label": False}]
    assert list(map(shown, rows_of(chat_recipe(tmp_path, chat_model, records)))) == [QA]


@pytest.mark.parametrize("objective", ["sft", "dpo", "grpo"])
def test_a_blank_question_is_dropped(tmp_path, chat_model, objective):
    blanks = [{"instruction": " "}, {"context": ""}, {"instruction": None, "input": ""}]
    replies = {"output": "a", "chosen": "a", "rejected": "b"}
    records = [one | replies for one in [*blanks, {"instruction": "", "input": "q"}]]
    (row,) = rows_of(chat_recipe(tmp_path, chat_model, records, objective))
    assert row.origins[0].endswith(":4")


def test_a_mapped_column_is_found_in_any_case_or_missed_aloud(tmp_path, chat_model, capsys):
    records, columns = (
        [{"Ask": "q", "More": "i", "output": "a"}],
        {"instruction": "ask", "input": "more", "system": "typo"},
    )
    (row,) = rows_of(chat_recipe(tmp_path, chat_model, records, columns=columns))
    assert shown(row) == "<user|q|i>|<assistant|[a>]"
    assert "'columns' names is missing from 1 examples" in capsys.readouterr().err


def test_columns_and_a_system_message_come_from_the_source(tmp_path, chat_model):
    records = [{"prompt": "q", "reply": "a", "messages": 3}]
    with refused("chats.jsonl:1: 'messages' should be a list"):
        rows_of(chat_recipe(tmp_path, chat_model, records))
    columns = {"instruction": "prompt", "output": "reply", "messages": None}
    (row,) = rows_of(chat_recipe(tmp_path, chat_model, records, columns=columns, system="s"))
    assert shown(row) == f"<system|s>|{QA}"
    with refused("unknown key 'reply'.*our name first"):
        rows_of(chat_recipe(tmp_path, chat_model, records, columns={"reply": "output"}))


@pytest.mark.parametrize(
    ("objective", "record", "message"),
    [
        (
            "dpo",
            {"prompt": str([Q]), "chosen": "a", "rejected": "b"},
            "'prompt' should be a list or an object",
        ),
        ("sft", {"instruction": "q", "response": {"a": 1}}, "'response' should hold text"),
        (
            "sft",
            {"messages": [{"role": "usr", "content": "q"}]},
            r"'messages\[0\]' has the role 'usr'.*'user'",
        ),
        ("sft", {"messages": [Q, {"role": "assistant"}]}, r"'messages\[1\]' has no 'content'"),
        ("sft", {"messages": [user([{"type": "image_url"}]), A]}, ".*has a part that is not text"),
        ("sft", {"messages": [Q, assistant(5)]}, r"'messages\[1\].content' should hold text"),
        ("sft", {"messages": [Q, assistant("\ud83d")]}, ".*(surrogate|not valid JSON)"),
        ("sft", {"messages": calling("{oops")}, ".*arguments' should be a list or an object"),
        ("sft", {"messages": [Q, A | {"loss_weight": 0.5}]}, r"'messages\[1\].loss_weight' should be 0 or 1"),
        ("sft", {"messages": [Q, assistant([{"text": "a", "train": False}])]}, ".*a part with a weight"),
        ("sft", {"instruction": "q", "instances": ["a"]}, "'instances' should hold objects"),
        ("sft", {"messages": [Q, A] * 501}, "this conversation has 1,002 turns"),
        ("sft", {"query": "q"}, r"sft needs .*\(found: 'query'\).*'columns'"),
        ("sft", [1], "a record should be an object"),
        ("dpo", {"messages": [Q, A]}, "dpo needs 'chosen' and 'rejected'"),
        ("reward", {"chosen": "a", "rejected": "b", "margin": "wide"}, "'margin' should be a number"),
        ("kto", {"prompt": "q", "completion": "a", "label": "maybe"}, "'label' should be true or false"),
    ],
)
@pytest.mark.parametrize("name", ["chats.jsonl", "chats.json"])
def test_a_bad_record_is_named_or_skipped(tmp_path, chat_model, objective, record, message, name):
    path = write_records(tmp_path / name, [{"chosen": [Q, A], "rejected": [Q, B]}, record])
    recipe = chat_recipe(tmp_path, chat_model, path, objective)
    with refused(f"{name}:2: {message}"):
        rayapp.prepare(recipe, local=True)
    assert rayapp.prepare(recipe, {"data.on_bad_record": "skip"}, local=True)["chats"].skipped_records == 1


def test_a_reward_needs_its_answer_in_every_record(tmp_path, chat_model):
    for record, message in (
        ({"prompt": "q"}, "'answer', which is not"),
        ({"prompt": "q", "answer": "no idea"}, "no number"),
    ):
        recipe = chat_recipe(tmp_path, chat_model, [{"prompt": "q", "gt_answer": 0}, record], "grpo")
        with refused(f"chats.jsonl:2: .*{message}"):
            rayapp.prepare(recipe, {"train.grpo": {"max_new_tokens": 4}}, local=True)


def test_every_format_gives_the_same_batch(tmp_path, chat_model):
    records = [
        {
            "instruction": f'say "{n}",\nnaïve; cat',
            "input": "",
            "output": f"{n} 東京",
            "history": [["q", "a"]],
        }
        for n in range(5)
    ]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    (tmp_path / "plain.jsonl").write_text("\n".join(lines) + "\n", "utf-8")
    (tmp_path / "windows.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    (tmp_path / "array.json").write_text(json.dumps(records, indent=2), "utf-8-sig", newline="\r\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "table.parquet")
    with (tmp_path / "excel.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [[*list(record.values())[:3], json.dumps(record["history"])] for record in records]
        csv.writer(file, delimiter=";").writerows(
            [["Instruction", "input", "output", "history"], *rows, [""] * 4]
        )
    names = "plain.jsonl", "windows.jsonl", "array.json", "table.parquet", "excel.csv"
    hashes = {
        rayapp.peek(chat_recipe(tmp_path, chat_model, tmp_path / name), local=True).batch_hash
        for name in names
    }
    assert len(hashes) == 1


def test_parquet_does_not_pad_the_arguments_of_calls(tmp_path, chat_model):
    records = [{"messages": calling({"x": 1})}, {"messages": calling({"y": 2})}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "calls.parquet")
    assert shown(rows_of(chat_recipe(tmp_path, chat_model, tmp_path / "calls.parquet"))[0]) == ASKED + CALL


def test_a_new_shape_is_one_function(tmp_path, chat_model, monkeypatch):
    def ticket(record):
        if record.has("ticket", "resolution"):
            record.alias("ticket", "instruction")
            record.alias("resolution", "output")

    monkeypatch.setattr(record_shapes, "_SHAPES", [*record_shapes._SHAPES, ticket])
    records = [{"Ticket": "q", "resolution": "a"}, {"messages": [Q, A]}]
    assert list(map(shown, rows_of(chat_recipe(tmp_path, chat_model, records)))) == [QA, QA]
