import random

import pytest

import rayapp
from rayapp.data.curate import duplicates, groups
from rayapp.data.read import pieces
from tests.crawls import (
    corpus_of,
    curated,
    documents_in,
    examples_in,
    page,
    pages,
    reasons,
    recipe_of,
    write,
    written,
)


def near(text):
    return text + " Thanks."


def test_exact_and_near(tmp_path):
    texts = [page(0), page(1), page(0) + "\n", near(page(1)), page(0).upper(), page(0).replace("\n", "\r\n")]
    copy = "deduplicate"
    assert reasons(tmp_path, texts, {"deduplicate": "exact"}) == [None, None, copy, None, None, copy]
    assert reasons(tmp_path, texts, {"deduplicate": "near"}) == [None, None, copy, copy, copy, copy]


def test_the_kept_copy_is_the_first_that_passes_the_rules_in_the_first_source(tmp_path):
    records = [{"text": page(0), "ok": False}, {"text": page(0), "ok": True}, {"text": page(1), "ok": True}]
    recipe = recipe_of(tmp_path, records, {"deduplicate": "near"}, keep={"ok": True})
    recipe["data"]["sources"]["books"] = write(tmp_path / "books.jsonl", [near(page(1)), page(2)])
    assert curated(tmp_path, recipe)[0] == records[1:]
    assert written(tmp_path / "out/kept/books") == [{"text": page(2)}]
    (shown,) = rayapp.peek_dropped(recipe, rule="deduplicate")
    assert (shown.origin, shown.cause) == (f"{tmp_path}/books.jsonl:1", f"a copy of {tmp_path}/web.jsonl:3")


def test_many_small_tasks_keep_what_one_does_and_none_holds_much(tmp_path, monkeypatch):
    rng = random.Random(0)
    seeds = [rng.choice([0, rng.randrange(150)]) for _ in range(400)]  # Half are one page.
    texts = [rng.choice([str, near])(page(seed, 20)) for seed in seeds]
    expected = [None if seeds.index(seed) == number else "deduplicate" for number, seed in enumerate(seeds)]
    sizes, compare = [], duplicates._compare
    monkeypatch.setattr(
        duplicates, "_compare", lambda entries: sizes.append(len(entries)) or compare(entries)
    )
    monkeypatch.setattr(pieces, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(groups, "_KEYS_IN_A_GROUP", 600)
    assert reasons(tmp_path, texts, {"deduplicate": "near"}) == expected
    assert len(sizes) > 20 and max(sizes) <= 600
    assert not list(tmp_path.glob("runs/tokens/curation/*.keys"))


@pytest.mark.parametrize("rules", [{}, {"filters": ["c4"], "redact": True}])
def test_no_copy_of_a_validation_file_is_trained_on(tmp_path, rules):
    held_out = [f"Menu\n{page(0)}\nWrite to bob@example.com today.", page(1)]
    recipe = recipe_of(tmp_path, [held_out[0], near(held_out[1]), page(2)], {"deduplicate": "near"}, **rules)
    recipe["data"]["sources"]["clean"] = {"validation": write(tmp_path / "clean.jsonl", held_out)}
    _, corpus, folder = corpus_of(recipe)
    assert documents_in(corpus, folder) == [page(2)]
    assert documents_in(corpus, folder, "clean", "validation") == held_out
    assert [one["reason"] for one in curated(tmp_path, recipe)[1]] == ["validation_copy"] * 2


def test_no_copy_of_a_held_out_document_is_trained_on(tmp_path):
    texts = [page(seed, 20) for seed in range(60)]
    recipe = recipe_of(tmp_path, texts, {"deduplicate": "near", "split": "80,20,0"})
    recipe["data"]["sources"]["more"] = write(tmp_path / "more.jsonl", [*map(near, texts), *pages(30, 100)])
    _, corpus, folder = corpus_of(recipe)
    trained, held_out = (
        [
            one.removesuffix(" Thanks.")
            for name in ("web", "more")
            for one in documents_in(corpus, folder, name, part)
        ]
        for part in ("train", "validation")
    )
    assert len(set(trained)) == len(trained) and len(held_out) > 15
    assert sorted({*trained, *held_out}) == sorted(texts + pages(30, 100)) and set(trained).isdisjoint(
        held_out
    )


def chat(question, answer, system=None):
    turns = [("system", system)] * bool(system) + [("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def post_training(folder, chat_model, records, objective, data=(), **source):
    recipe = recipe_of(folder, records, {"sequence_length": 1024, **dict(data)}, **source)
    return recipe | {
        "model": {"pretrained": str(chat_model)},
        "tokenizer": None,
        "train": {"objective": objective},
    }


def test_conversations(tmp_path, chat_model):
    system = page(9, 60)
    records = [chat("Why?", page(0)), {"instruction": "Why?", "output": page(0)}, chat("Why?", near(page(0)))]
    records += [chat("One?", "Mail a@example.com", system), chat("Two?", "No", system)]
    recipe = post_training(tmp_path, chat_model, records, "sft", {"deduplicate": "near"}, redact=True)
    assert curated(tmp_path, recipe)[0] == [records[0], chat("One?", "Mail <EMAIL>", system), records[4]]
    assert len(curated(tmp_path, recipe, ["data.deduplicate=exact"])[0]) == 4
    trained, _ = examples_in(
        recipe, ["data.sequence_length=4096", "model.config={max_position_embeddings: 4096}"]
    )
    assert len(trained) == 3 and "Mail <EMAIL>" in str(trained) and "Thanks" not in str(trained)


@pytest.mark.parametrize(("objective", "sequences"), [("dpo", 6), ("kto", 6), ("grpo", 3)])
def test_pairs_and_prompts(tmp_path, chat_model, objective, sequences):
    pair = {"prompt": "Say one.", "chosen": "one", "rejected": "two", "answer": "1"}
    records = [
        pair,
        pair | {"id": 2},
        pair | {"rejected": "three", "answer": "2"},
        pair | {"prompt": "Say it."},
    ]
    recipe = post_training(tmp_path, chat_model, records, objective, {"deduplicate": "exact"})
    assert len(examples_in(recipe)[0]) == sequences


def test_replies_to_one_prompt_are_held_out_together_whatever_the_rules(tmp_path, chat_model):
    records = [
        {"prompt": f"Q{n // 3}: ", "chosen": f"a{n} x@example.com", "rejected": "b", "n": n}
        for n in range(90)
    ]
    recipe = post_training(tmp_path, chat_model, records, "dpo", {"split": "70,30,0"}, keep={"n": {"min": 0}})
    trained, held_out = examples_in(recipe)
    assert held_out and {one.partition(":")[0] for one in trained}.isdisjoint(
        one.partition(":")[0] for one in held_out
    )
    fewer, same = examples_in(recipe, ["data.sources.web.keep.n.min=45", "data.sources.web.redact=true"])
    assert same == held_out and len(fewer) < len(trained) and "@" not in str(fewer)


def test_records_that_the_template_refuses_leave_the_others_in_place(tmp_path, chat_model):
    template = "{% for m in messages %}{% if m.content == 'bad' %}{{ raise_exception('no') }}{% endif %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    records = [chat("bad", "x"), chat("a", "first"), {"other": 1}, chat("a", "first"), chat("b", "second")]
    data = {"deduplicate": "exact", "on_bad_record": "skip", "chat_template": template}
    trained, _ = examples_in(post_training(tmp_path, chat_model, records, "sft", data))
    assert len(trained) == 2 and "first" in trained[0] and "second" in trained[1]
