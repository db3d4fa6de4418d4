"""What a record holds is trained, or its loss is reported."""

import re

import pytest

import rayapp
from rayapp.data.chat.examples import parse_record
from rayapp.data.chat.reply_spans import LeftOut
from rayapp.data.chat.turns import Conversation, read_turns
from rayapp.data.read.reader import ExampleOptions
from rayapp.recipe.objectives import BUILT_IN
from tests.chats import END, SIMPLE, START, assistant, chat_recipe, make_model, refused, rows_of, shown, user
from tests.data.chat.test_masks import THINKING, published_templates

Q, A, B = user("q"), assistant("a"), assistant("b")
STRIPS = SIMPLE.replace("m.content", "m.content.split('</think>')[-1]")
TEXT = {"type": "text", "text": "a"}
REASONED = [
    *(
        {"messages": [Q, assistant("a", **{key: "a"})]}
        for key in ("reasoning_content", "reasoning", "thinking")
    ),
    {"messages": [Q, assistant([{"type": "reasoning", "value": "a"}, {"type": "text", "value": "a"}])]},
    {"messages": [Q, assistant([{"type": "thinking", "thinking": "a", "signature": "x"}, TEXT])]},
    {"messages": [Q, assistant([{"type": "thinking", "thinking": [TEXT]}, TEXT])]},
    {"messages": [Q, {"role": "model", "parts": [{"text": "a", "thought": True}, {"text": "a"}]}]},
    {"messages": [Q, assistant("<think>\na\n</think>\n\na")]},
    {"messages": [Q, A], "reasoning_content": "a"},
    {"instruction": "q", "Thought": "a", "output": "a"},
    {"prompt": [Q], "completion": [A], "reasoning": ["a"]},
]


def notes_of(recipe, capsys, overrides=None):
    rows_of(recipe, overrides)
    return [line for line in capsys.readouterr().err.splitlines() if re.search("Warning|Note", line)]


def test_chatml_trains_reasoning_wherever_it_is(tmp_path, chat_model, capsys):
    rows = rows_of(chat_recipe(tmp_path, chat_model, REASONED))
    assert list(map(shown, rows)) == ["<user|q>|<assistant|[<think>|a|</think>||a>]"] * len(REASONED)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("objective", ["sft", "kto"])
def test_the_last_replys_dropped_reasoning_is_counted(tmp_path, chat_model, objective, capsys):
    recipe = chat_recipe(tmp_path, chat_model, [one | {"label": True} for one in REASONED], objective)
    (note,) = notes_of(recipe, capsys, {"data.chat_template": STRIPS})
    assert f"leaves out the reasoning of the last reply in {len(REASONED)} examples" in note


@pytest.mark.parametrize(
    ("objective", "record", "template", "words"),
    [
        (
            "dpo",
            {"prompt": [Q], "chosen": [A], "rejected": [B | {"thinking": "x"}]},
            SIMPLE,
            "of the last reply",
        ),
        ("grpo", {"prompt": [Q, A | {"thinking": "x"}, Q]}, SIMPLE, "earlier reasoning of 1"),
        ("sft", {"messages": [Q, assistant("x</think>a")]}, STRIPS, "of the last reply in 1"),
        (
            "sft",
            {"messages": [Q, A, {"role": "system", "content": "Be brief."}, Q, A]},
            SIMPLE.replace(
                "in messages", "in messages if m.role != 'system' or m == messages[0] and m.content[0] == 'Q'"
            ),
            "system message of 1",
        ),
        (
            "sft",
            {"messages": [Q, assistant("Let me see.", tool_calls=[{"name": "f"}])]},
            SIMPLE.replace("m.content", "m.tool_calls | tojson if m.tool_calls else m.content"),
            "the text or a tool call of a message in 1",
        ),
        (
            "sft",
            {"messages": [Q, assistant("", tool_calls=[{"name": "f"}, {"name": "g"}])]},
            SIMPLE.replace("m.content", "m.tool_calls[0] | tojson if m.tool_calls else m.content"),
            "the text or a tool call of a message in 1",
        ),
    ],
    ids=["rejected side", "prompt", "no opening tag", "later system", "text beside a call", "second call"],
)
def test_what_a_template_leaves_out_is_counted(
    tmp_path, chat_model, objective, record, template, words, capsys
):
    (note,) = notes_of(
        chat_recipe(tmp_path, chat_model, [record], objective), capsys, {"data.chat_template": template}
    )
    assert words in note


def test_a_generation_prompt_that_training_does_not_see_is_counted(tmp_path, chat_model, capsys):
    records = [{"messages": [Q, A]}, {"messages": [Q, assistant("a", reasoning="why")]}]
    (note,) = notes_of(chat_recipe(tmp_path, chat_model, records), capsys, {"data.chat_template": THINKING})
    assert "generation prompt is not what precedes the last reply in 1 examples" in note


def test_published_templates_render_reasoning_or_are_reported():
    outcomes = set()
    for file, _, _, replies in published_templates():
        for reply in (assistant("two2", reasoning="why1"), assistant("<think>\nwhy1\n</think>\n\ntwo2")):
            marked = replies.mark(Conversation(read_turns([user("one1"), reply], "messages"), 0, None))
            ((start, end),) = marked.spans
            outcomes.add(trained := "why1" in marked.text[start:end])
            assert marked.left_out & ~LeftOut.GENERATION_PROMPT == (
                0 if trained else LeftOut.LAST_REASONING
            ), file.name
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("objective", "record", "names"),
    [
        (
            "sft",
            {"messages": [Q, A], "hint": "Think", "id": "t0", "category": "open qa", "score": 3},
            ["hint"],
        ),
        ("sft", {"messages": [Q, A], "source": "Das ist der Satz, der zu übersetzen ist."}, ["source"]),
        ("sft", {"messages": [Q, A | {"refusal": "No", "id": "m1"}]}, ["messages.refusal"]),
        (
            "sft",
            {"messages": [Q, A], "doc": {"id": "d", "body": "Text"}, "ideas": ["One"]},
            ["doc.body", "ideas"],
        ),
        ("sft", {"messages": [{"role": "system", "content": "s"}, Q, A], "system": "Other"}, ["system"]),
        ("sft", {"messages": [Q, A], "weight": 0.5, "reasoning": "off"}, ["weight"]),
        (
            "sft",
            {"prompt": "q", "input": "More", "completion": "a", "thinking": "Why"},
            ["input", "thinking"],
        ),
        (
            "sft",
            {"instruction": "q", "question": "Other", "output": "a", "answer": "B"},
            ["question", "answer"],
        ),
        ("sft", {"instruction": "Say", "input": "it", "output": "it", "text": "### Say\n### it\n### it"}, []),
        (
            "sft",
            {"prompt": "q", "prompt_id": "ab", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
            [],
        ),
        ("dpo", {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, []),
        (
            "dpo",
            {"prompt": "Other", "chosen": [Q, A], "rejected": [Q, B], "reasoning": "As"},
            ["prompt", "reasoning"],
        ),
        ("grpo", {"question": "q", "choices": ["Red", "Blue"], "answer": "Red"}, ["choices"]),
        ("grpo", {"prompt": [Q], "data_source": "gsm", "ability": "math", "extra_info": {"x": "Y"}}, []),
    ],
)
def test_fields_of_text_that_are_not_read_are_found(objective, record, names):
    (parsed,) = parse_record(record, ExampleOptions(BUILT_IN[objective].records))
    assert (parsed.unused, parsed.has_prompt) == (names, True)


def test_an_unread_field_is_named_until_it_is_mapped_or_hidden(tmp_path, chat_model, capsys):
    records = [{"data": {"ask": "q", "more": "Some"}, "output": "a", "hint": "Look"}] * 2
    (note,) = notes_of(
        chat_recipe(tmp_path, chat_model, records, columns={"instruction": "data.ask"}), capsys
    )
    assert "'data.more' in 2 examples, 'hint' in 2 examples" in note
    columns = {"instruction": "data.ask", "reasoning": "data.more", "hint": None}
    assert not notes_of(chat_recipe(tmp_path, chat_model, records, columns=columns), capsys)


def test_a_source_with_nothing_left_names_its_unread_fields(tmp_path, chat_model):
    with refused("no example is left.*'query' in 1 examples"):
        rows_of(chat_recipe(tmp_path, chat_model, [{"query": "Why", "chosen": [A], "rejected": [B]}], "dpo"))


RENDERED = f"{START}user\nq{END}\n{START}assistant\n"


@pytest.mark.parametrize(
    ("objective", "record", "notes"),
    [
        (
            "dpo",
            {"query": "Why", "chosen": "The cat", "rejected": "The dog"},
            ["no prompt.*'query' in 1", "plain str"],
        ),
        (
            "sft",
            {"problem": "Why", "id": "t0", "text": "So " * 99},
            ["plain text", "no prompt.*'problem' in 1 s"],
        ),
        (
            "sft",
            {"text": RENDERED * 9},
            ["plain text", "1 sampled documents look already rendered", START[2:-2]],
        ),
        (
            "sft",
            {"prompt": RENDERED, "completion": "a"},
            ["1 examples look already rendered", "im_", "plain strings"],
        ),
        ("grpo", {"question": "[INST] q [/INST]"}, ["1 examples look already rendered"]),
    ],
    ids=["pair", "text", "rendered text", "rendered prompt", "another template"],
)
def test_every_verb_gives_the_notes(tmp_path, chat_model, objective, record, notes, capsys):
    recipe = chat_recipe(tmp_path, chat_model, [record], objective)
    recipe["train"] |= {"steps": 1, "batch_size": 1}
    for verb in (rayapp.prepare, rayapp.plan, rayapp.train, rayapp.peek):
        verb(recipe, local=True)
        said = [
            line for line in "".join(capsys.readouterr()).splitlines() if re.match("chats: (Warn|Note)", line)
        ]
        assert len(said) == len(notes), (verb, said)
        assert all(map(re.search, notes, said)), (verb, said)


def test_plain_strings_for_a_base_model_get_no_note(tmp_path, capsys):
    base = make_model(tmp_path / "base", template=None)
    assert not notes_of(
        chat_recipe(tmp_path, base, [{"prompt": "q", "completion": " a<|endoftext|>"}]), capsys
    )
