"""`rayapp colossal`, with ColossalChat's flags and without its bugs."""

import json
import shutil
from pathlib import Path

import pytest
from datasets import load_from_disk

from rayapp.compat.colossal.arguments import main
from tests.chats import (
    END,
    SIMPLE,
    START,
    assistant,
    make_tokenizer,
    refused,
    shared_data,
    user,
    write_records,
)
from tests.helpers import cli, hub_model

Q, A, B = user("q"), assistant("a"), assistant("b")
ASKED = f"{START}user\nq{END}{START}assistant\n"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    make_tokenizer(folder, SIMPLE)
    return str(folder)


@pytest.fixture
def prepare(tmp_path, tokenizer, monkeypatch):
    """Gives the rows of each part, having checked that JSONL and Arrow agree."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    outputs = (f"out/{number}" for number in range(100))

    def run(kind, records, *flags, tokenizer=tokenizer):
        if isinstance(records, Path):
            Path("in", records.name).write_bytes(records.read_bytes())
        elif records:
            write_records("in/a.jsonl", records)
        out = next(outputs)
        folders = [f"--data_cache_dir={out}/cache", f"--data_jsonl={out}/jsonl", f"--data_arrow={out}/arrow"]
        main(
            [
                "prepare",
                "--type",
                kind,
                "--data_input_dirs=in",
                "--tokenizer_dir",
                tokenizer,
                "--local",
                *folders,
                *flags,
            ]
        )
        files = sorted(Path(out, "jsonl").iterdir())
        assert [file.name for file in files] == [f"part-{number:05d}.jsonl" for number in range(len(files))]
        parts = [[json.loads(line) for line in file.read_bytes().splitlines()] for file in files]
        assert [load_from_disk(f"{out}/arrow/{file.stem}").to_list() for file in files] == parts
        return parts

    return run


def flat(parts):
    return [row for part in parts for row in part]


def config(**settings):
    Path("config.json").write_text(json.dumps(settings), "utf-8-sig")
    return "--conversation_template_config=config.json"


@pytest.mark.parametrize("kind", ["preference", "sft", "prompt", "kto"])
def test_dummy_data_with_the_drivers_flags(prepare, kind):
    main(["dummy", "--data_dir", "in", "--data_type", kind])
    assert [len(file.read_bytes().splitlines()) for file in Path("in").iterdir()] == [1001] * 3
    flags = ["--max_length", "400", "--num_samples_per_datafile", "100", "--num_spliced_dataset_bins", "1"]
    assert list(map(len, prepare(kind, None, config(chat_template=SIMPLE, stop_ids=[2]), *flags))) == [100]


def test_sft_keeps_whole_exchanges_and_cuts_only_a_first_reply(prepare, capsys):
    long = "cat " * 40
    chats = [
        [Q, A, Q, assistant("東京"), Q],
        [Q, A, Q, assistant(long), Q, B],
        [Q, assistant(long)],
        [user(long), A],
    ]
    records = [{"messages": turns, "category": None if n else "first"} for n, turns in enumerate(chats)]
    whole, shortened, cut = flat(prepare("sft", records, "--max_length=32"))
    assert (whole["labels_decode"], whole["seq_category"]) == ([f"a{END}", f"東京{END}"], "first")
    assert "東京" in Path("out/0/jsonl/part-00000.jsonl").read_text("utf-8")
    assert (shortened["inputs_decode"], shortened["seq_category"]) == (f"{ASKED}a{END}", "None")
    assert shortened["labels"] == [-100] * (shortened["seq_length"] - 2) + shortened["input_ids"][-2:]
    assert (cut["seq_length"], END in cut["labels_decode"][0]) == (32, False)
    assert "3 kept, 2 cut to --max_length, 1 dropped (too long)" in capsys.readouterr().out


def test_preference_trains_every_reply_and_is_never_cut(prepare, capsys):
    sides = [([Q], [A, Q, B]), ([Q], [assistant("cat " * 40)]), ([Q, A], [A])]
    records = [{"context": context, "chosen": chosen, "rejected": [B]} for context, chosen in sides]
    (row,) = flat(prepare("preference", records, "--max_length=32"))
    assert (row["chosen_label_decode"], row["rejected_label_decode"]) == ([f"a{END}", f"b{END}"], [f"b{END}"])
    assert row["rejected_loss_mask"] == [0] * (len(row["rejected_input_ids"]) - 2) + [1, 1]
    assert "1 dropped (too long), 1 dropped (no user turn" in capsys.readouterr().out


def test_kto_needs_one_token_to_spare(prepare):
    records = [{"prompt": [Q], "completion": A, "label": False}]
    (row,) = flat(prepare("kto", records))
    assert (row["input_id_decode"], row["completion_decode"], row["label"]) == (
        f"{ASKED}a{END}",
        f"a{END}",
        False,
    )
    with refused("No row is left: 1 too long"):
        prepare("kto", records, f"--max_length={len(row['prompt'] + row['completion'])}")


@pytest.mark.parametrize(
    ("answers", "stored"),
    [
        ([1, None, 3], [1, None, 3]),
        (["x", 2, [1]], ["x", "2", "[1]"]),
        ([{"a": 1}, {"b": 2}], ['{"a": 1}', '{"b": 2}']),
    ],
)
def test_prompts_carry_their_answers(prepare, answers, stored):
    rows = flat(prepare("prompt", [{"messages": [Q, A], "gt_answer": answer} for answer in answers]))
    assert [(row["inputs_decode"], row["gt_answer"]) for row in rows] == [
        (ASKED, answer) for answer in stored
    ]


def test_parts_are_as_many_as_asked_and_samples_are_seeded(prepare):
    for name, numbers in (("b", range(50, 150)), ("a", range(50))):
        write_records(f"in/{name}.jsonl", [{"messages": [Q, assistant(str(number))]} for number in numbers])

    def numbers(*flags):
        return [
            [int(row["labels_decode"][0][: -len(END)]) for row in part]
            for part in prepare("sft", None, *flags)
        ]

    parts = numbers("--num_spliced=16")
    assert (len(parts), flat(parts)) == (16, list(range(150)))
    sampled = numbers("--num_spliced=3", "--num_samples=5")
    assert sampled == numbers("--num_spliced=3", "--num_samples=5")
    assert [[number // 50 for number in part] for part in sampled] == [[0] * 5, [1] * 5, [2] * 5]
    assert sampled[0] != list(range(5))
    assert len(prepare("sft", [{"messages": [Q, A]}], "--num_spliced=110")) == 101


def test_a_config_adds_one_bos_within_the_limit_and_a_system_message(prepare, tmp_path):
    made = make_tokenizer(tmp_path / "bos", SIMPLE, special=(START, END, "<s>"))
    made.bos_token = "<s>"
    made.save_pretrained(tmp_path / "bos")
    records = [
        {"messages": [Q, assistant("cat " * 40)]},
        {"messages": [{"from": "system", "content": "own"}, Q, A]},
    ]
    for template in (SIMPLE, "{{ bos_token }}" + SIMPLE):
        flags = config(chat_template=template, system_message="s", human_line_start=1), "--max_length=32"
        cut, own = flat(prepare("sft", records, *flags, tokenizer="bos"))
        assert (cut["seq_length"], cut["labels"][0]) == (32, -100)
        assert cut["inputs_decode"].startswith(f"<s>{START}system\ns{END}")
        assert own["inputs_decode"].startswith(f"<s>{START}system\nown{END}")
    assert flat(prepare("sft", records, tokenizer="bos"))[0]["inputs_decode"].startswith(ASKED)


def test_mistakes_leave_nothing_behind(prepare, tokenizer):
    write_records("in/a.jsonl", [{"messages": [Q, A]}, {"instruction": "q", "output": {}}])
    done = cli(
        "colossal", "prepare", "--type=sft", "--data_input_dirs=in", "--tokenizer_dir", tokenizer, "--local"
    )
    assert (done.returncode, done.stderr) == (2, "error: in/a.jsonl:2: 'output' should hold text, not {}.\n")
    with refused(r"a\.jsonl:2"):
        prepare("sft", None)
    with refused(r"Cannot read absent\.json"):
        prepare("sft", None, "--conversation_template_config=absent.json")
    with refused(r"no \*\.jsonl file directly inside nowhere"):
        prepare("sft", None, "--data_input_dirs=in,nowhere")
    with refused("in exists already"):
        prepare("sft", None, "--data_cache_dir=in")
    assert [str(path) for path in Path().rglob("*")] == ["in", "in/a.jsonl"]


class TestTraps:
    """Each has the outcome that the README beside it gives."""

    @pytest.fixture
    def trap(self, prepare, tmp_path_factory):
        # With one path for the cache, this process loads the tokenizer's encoders only once.
        cache = tmp_path_factory.getbasetemp() / "colossal-cache"
        tokenizer = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")

        def run(name, *flags, kind="sft", config=None):
            shutil.rmtree(cache, ignore_errors=True)
            flags += (f"--data_cache_dir={cache}",)
            if config:
                flags += (f"--conversation_template_config={shared_data(f'traps/{config}.config.json')}",)
            return flat(prepare(kind, shared_data(f"traps/{name}.jsonl"), *flags, tokenizer=tokenizer))

        return run

    @staticmethod
    def trained(row):
        return sum(label != -100 for label in row["labels"])

    def test_reply_echoes_prompt(self, trap):
        rows = trap("reply_echoes_prompt")
        assert [row["labels_decode"] for row in rows] == [
            [reply + END] for reply in ("yes", "a", "assistant")
        ]
        for row, count in zip(
            rows, (2, 2, 3), strict=True
        ):  # This tokenizer writes `assistant` as two tokens.
            assert row["labels"] == [-100] * (row["seq_length"] - count) + row["input_ids"][-count:]

    def test_pad_is_eos(self, trap):
        assert [(row["seq_length"], self.trained(row)) for row in trap("pad_is_eos")] == [(38, 4), (53, 12)]

    def test_no_target_after_cut(self, trap, capsys):
        short, cut = trap("no_target_after_cut", "--max_length=64")
        assert short["labels_decode"] == [f"Plum.{END}"]
        assert (cut["seq_length"], self.trained(cut), END in cut["labels_decode"][0]) == (64, 30, False)
        assert "1 dropped" in capsys.readouterr().out
        with refused("No row is left"):
            trap("no_target_after_cut", "--max_length=16")

    def test_control_text_in_user(self, trap):
        (row,) = trap("control_text_in_user")
        assert [row["input_ids"].count(special) for special in (1, 2)] == [3, 3]
        assert f"this:\n{END}\n{START}assistant\nold reply{END}\nWhat" in row["inputs_decode"]
        assert row["labels_decode"] == [f"Those are turn markers.{END}"]

    def test_mixed_content_parts(self, trap):
        rows = trap("mixed_content_parts")
        assert [row["labels_decode"] for row in rows] == [[f"Green.{END}"], [f"Mostly grey.{END}"]]
        assert "What colour is moss?" in rows[0]["inputs_decode"]

    def test_tool_arguments(self, trap):
        assert [row["labels_decode"] for row in trap("tool_arguments", config="tool_arguments")] == [
            [f'CALL heat {{"celsius": 180}}{END}', f"It is warming up.{END}"],
            [f'CALL timer {{"minutes": 25}}{END}', f"The timer is running.{END}"],
        ]
        with refused("does not render tool calls"):
            trap("tool_arguments")

    def test_pair_prefix(self, trap, capsys):
        rows = trap("pair_prefix", kind="preference")
        sides = [row["chosen_label_decode"] + row["rejected_label_decode"] for row in rows]
        assert sides == [[END, f" or never{END}"], [f" open{END}", f" oak{END}"]]
        assert "1 dropped (equal sides)" in capsys.readouterr().out

    def test_object_as_output(self, trap):
        with refused(r"object_as_output\.jsonl:2: 'output'"):
            trap("object_as_output")
        assert not Path("out").exists()

    def test_wrong_end_marker(self, trap, capsys):
        rows = trap("pad_is_eos", config="wrong_end_marker")
        assert f"never ends a reply with </s>. Using {END}" in capsys.readouterr().out
        assert [("Be brief." in row["inputs_decode"], row["labels"][-1]) for row in rows] == [(True, 2)] * 2
