"""Records as other tools write them, and records that are probably not trained as they were meant."""

import json

import pytest

from rayapp.data.chat.examples import parse_record
from rayapp.data.read.formats import Unreadable
from rayapp.data.read.reader import ExampleOptions
from tests.chats import EOS, assistant, chat_recipe, rows_of, shown, user

Q, A = user("q"), assistant("a")
CALL = {"name": "f", "arguments": {"n": 1}}
WRITTEN = f"<tool_call>{json.dumps(CALL)}</tool_call>"
PLAIN = "<user|q>|<assistant|[a>]"
ANSWERED = f'<user|q>|<assistant|[{WRITTEN}>]|<tool|{{"n": 2}}>|<assistant|[a>]'
SECOND_ONLY = f"<user|q>|<assistant|b>|{PLAIN}"


def chat(*turns, **more):
    return {"messages": [Q, *turns], **more}


def said(role, content):
    return {"role": role, "content": content if isinstance(content, str) else json.dumps(content)}


READ = [
    ([Q, A], PLAIN),
    ({"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}}, PLAIN),
    ({"instruction": "q", "input": float("nan"), "output": "a"}, PLAIN),
    (chat(A, system=[{"type": "text", "text": "s"}]), f"<system|s>|{PLAIN}"),
    (
        chat(assistant(None, tool_calls=[], function_call=CALL), {"role": "tool", "content": {"n": 2}}, A),
        ANSWERED,
    ),
    (chat(said("tool_call", CALL), said("tool_response", {"n": 2}), A), ANSWERED),
    (chat(said("function-call", CALL), said("function-response", {"n": 2}), A), ANSWERED),
    (
        chat(
            assistant([{"type": "tool_use", "id": "1", "name": "f", "input": {"n": 1}}]),
            user([{"type": "tool_result", "tool_use_id": "1", "content": '{"n": 2}'}]),
            A,
        ),
        ANSWERED,
    ),
    (
        chat(said("function_call", f"So\n{WRITTEN}\n{WRITTEN}")),
        f"<user|q>|<assistant|[So|{WRITTEN}|{WRITTEN}>]",
    ),
    (
        chat(said("function_call", f"<think>hm</think>\n{json.dumps(CALL)}")),
        f"<user|q>|<assistant|[<think>hm</think>|{WRITTEN}>]",
    ),
    (chat(assistant("b", masked=True), Q, assistant("a", masked=False)), SECOND_ONLY),
    (chat(assistant("b", loss=0), Q, assistant("a", loss=0.7)), SECOND_ONLY),
    (chat(assistant("b", loss_scale=0.0), Q, A), SECOND_ONLY),
    (chat(A, kto_tag=True), PLAIN),
]


def test_they_are_read_without_a_warning(tmp_path, chat_model, capsys):
    records = [record for record, _ in READ] + [chat(assistant("b"), kto_tag=0)]
    rows = rows_of(chat_recipe(tmp_path, chat_model, records))
    assert list(map(shown, rows)) == [expected for _, expected in READ]
    assert "Warning" not in capsys.readouterr().err


def test_a_completion_is_ended_once(tmp_path, chat_model):
    records = [{"prompt": "q", "completion": completion} for completion in (f"a{EOS}\n", "a\n")]
    assert list(map(shown, rows_of(chat_recipe(tmp_path, chat_model, records)))) == ["q[a$]", "q[a|$]"]


@pytest.mark.parametrize(
    "keys",
    [{"reasoning": [{"text": "r", "train": False}]}, {"reasoning": "r", "reasoning_train_detail": [{}]}],
    ids=["part", "offsets"],
)
def test_a_weight_on_some_of_the_reasoning_is_refused(keys):
    with pytest.raises(Unreadable, match="whole"):
        parse_record(chat(assistant("a", **keys)), ExampleOptions("conversations"))


ASKED = {"instruction": "q", "output": "a"}
NOTED = [
    (ASKED | {"choices": ["12", "13"]}, {}, ["choices"]),
    (ASKED | {"nums": [3, 4], "created": "2024-01-01", "stars": 3}, {}, ["nums"]),
    (ASKED | {"task": "请把下面的句子翻译成英文并且解释每一个词语。", "category": "翻译"}, {}, ["task"]),
    (chat(assistant([{"type": "text", "text": "a", "remark": "lost"}])), {}, ["messages.content.remark"]),
    ({"doc": json.dumps(ASKED | {"hint": "lost"})}, {key: f"doc.{key}" for key in ASKED}, ["doc.hint"]),
    (chat(A, better="b"), {"output": "better"}, ["overruled:better"]),
    (chat(A, prompt="q"), {"instruction": "prompt"}, []),
    ({"prompt": "q", "completion": "a", "better": "b"}, {"output": "better"}, ["overruled:better"]),
    (chat(A, chat_template_kwargs={"effort": "low"}), {}, ["setting:chat_template_kwargs"]),
    (chat(A, enable_thinking=False), {}, ["setting:enable_thinking"]),
    (chat(A, enable_thinking=False), {"enable_thinking": None}, []),
    (ASKED | {"messages": [user("lost")]}, {}, ["messages"]),
    (ASKED | {"output": " "}, {}, ["empty"]),
    (chat(assistant("", weight=0), Q, A), {}, []),
]


@pytest.mark.parametrize(("record", "columns", "expected"), NOTED, ids=range(len(NOTED)))
def test_what_is_not_trained_as_meant_is_named(record, columns, expected):
    (parsed,) = parse_record(record, ExampleOptions("conversations", tuple(columns.items())))
    assert [*parsed.unused, *parsed.notes] == expected


def test_the_warnings_reach_the_user(tmp_path, chat_model, capsys):
    rows_of(
        chat_recipe(
            tmp_path, chat_model, [chat(assistant(""), b="b", enable_thinking=True)], columns={"output": "b"}
        )
    )
    pair = {"prompt": "The sky", "chosen": "The sky is blue", "rejected": "The sky is red"}
    rows_of(chat_recipe(tmp_path, chat_model, [pair], "dpo"))
    warned = capsys.readouterr().err
    for words in ("read instead: 'b'", "not used: 'enable_thinking'", "an empty reply", "it is there twice"):
        assert words in warned
