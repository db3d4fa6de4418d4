import csv
import json
import re
from datetime import datetime

import pyarrow
import pyarrow.parquet
import pytest

import rayapp
from rayapp.recipe import load_recipe
from tests.crawls import CHINESE, GERMAN, THAI, curated, page, pages, reasons, recipe_of, write

QUESTION = "A well-known baker doesn't sell 1,200 loaves, but gives seven of them to each child on Mondays. How many remain?"


def test_each_kind_of_junk_has_its_rule(tmp_path):
    words = page(1).split()
    junk = {
        None: page(0),
        "gopher.min_words": "The end of it.",
        "gopher.max_mean_word_length": "the and of " * 4
        + " ".join(f"{word}internationalization" for word in words),
        "gopher.max_hash_ratio": " ".join(f"#{word}" for word in words),
        "gopher.max_bullet_lines": "\n".join(f"• {line}" for line in page(2).split("\n")),
        "gopher.max_ellipsis_lines": page(3).replace(".\n", "...\n"),
        "gopher.min_alphabetic_words": " | ".join(words),
        "gopher.min_stop_words": " ".join(word for word in page(4, 20).split() if len(word) > 4),
        "gopher.max_duplicate_paragraphs": "\n\n".join(
            [page(5), "Click here.", "Click here.", "Click here."]
        ),
        "gopher.max_duplicate_lines": page(6) + "\nShare" * 5,
        "gopher.max_top_2gram": page(7) + " cheap watches" * 20,
        "gopher.max_duplicate_5grams": f"{page(8)} {page(8)[:300]}".replace("\n", " "),
    }
    assert reasons(tmp_path, list(junk.values()), filters=["gopher"]) == list(junk)
    assert reasons(
        tmp_path, ["The end of it all."], filters=[{"gopher": {"min_words": 5, "min_mean_word_length": None}}]
    ) == [None]


def test_c4_and_fineweb(tmp_path):
    texts = [
        "Menu\n" + page(0),
        page(1) + "\nLorem ipsum dolor sit amet.",
        page(2) + "\nIt is {x} here.",
        page(3, 4),
        "Menu",
    ]
    expected = [None, "c4.max_lorem_ipsum", "c4.max_curly_brackets", "c4.min_sentences", "c4.min_sentences"]
    assert reasons(tmp_path, texts, filters=["c4"]) == expected
    kept, dropped = curated(tmp_path, recipe_of(tmp_path, texts, filters=["c4"]))
    assert kept == [{"text": page(0)}] and dropped[-1]["text"] == "Menu"
    texts = [
        page(0),
        page(1).replace(".", ""),
        page(2).replace(" a ", ".\n").replace(". ", ".\n").replace("s.", ".\nx."),
        page(3) + "\nRead all about it here." * 2,
    ]
    expected = [
        None,
        "fineweb.min_punctuated_lines",
        "fineweb.max_short_lines",
        "fineweb.max_duplicate_line_characters",
    ]
    assert reasons(tmp_path, texts, filters=["fineweb"]) == expected


def test_a_value_on_its_threshold_is_kept(tmp_path):
    text = "\n".join(page(seed, 1)[:-1] + ("..." if seed < 3 else ".") for seed in range(10))
    assert reasons(tmp_path, [text], filters=["gopher"], keep={"words": {"min": 100, "max": 100}}) == [None]


def test_rules_for_english_keep_other_languages_and_say_so(tmp_path, capsys):
    texts = [page(0), GERMAN, CHINESE, THAI]
    assert reasons(tmp_path, texts, filters=["gopher", "c4", "fineweb"]) == [None] * 4
    assert "3 documents in other languages are kept" in capsys.readouterr().out
    assert reasons(tmp_path, texts, keep={"language": ["en", "zh", False]}) == [
        None,
        "language",
        None,
        "language",
    ]
    short = [f"{GERMAN[:200]} {number}" for number in range(12)]
    reasons(tmp_path, short + pages(12) + [CHINESE] * 100, filters=["gopher"])
    assert "gopher.min_words was made for English, and drops 12 of 12 in de" in capsys.readouterr().out


RECORDS = [
    {"text": "one", "score": 3, "kind": "news", "ok": True, "date": "2021-05-01"},
    {"text": "two", "score": 2.5, "kind": "blog", "ok": False, "date": "2019-01-01"},
    {"text": " ", "score": 9, "kind": "news", "ok": True, "date": "2022-01-01"},
    {"text": "three", "score": None, "kind": None, "ok": None, "date": None},
    {"text": "four", "score": 10, "kind": "no", "ok": True, "date": "2023-01-01"},
]


def save(path, records):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]), delimiter=";")
            writer.writeheader()
            writer.writerows(records)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records))
    else:
        write(path, [{"text": one["text"], "metadata": one} for one in records])
    return str(path)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_conditions_on_fields_in_any_format(tmp_path, suffix):
    recipe = recipe_of(tmp_path, [], path=save(tmp_path / f"in.{suffix}", RECORDS))
    for keep, expected in [
        ({"metadata.score": {"min": 3}}, "one four"),
        ({"metadata": {"score": {"max": 3}}}, "one two"),
        ({"metadata.score": [3, 10]}, "one four"),
        ({"metadata.kind": ["news", False]}, "one four"),
        ({"metadata.kind": {"none_of": ["news"]}}, "two three four"),
        ({"metadata.ok": True}, "one four"),
        ({"metadata.date": {"max": "2021-12-31"}}, "one two"),
    ]:
        kept, _ = curated(tmp_path, recipe, {"data.sources.web.keep": keep})
        assert [one["text"] for one in kept] == expected.split(), keep


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            {"keep": {"metadata.scor": {"min": 3}}},
            "no record has such a field. The first has text, score, kind, ok, date. Did you mean 'metadata.score'?",
        ),
        ({"keep": {"word": {"min": 3}}}, "Did you mean 'words'?"),
        ({"keep": {"kind": {"min": 3}}}, "it is a number in no record. The first has 'news'"),
        ({"keep": {"words": {"mn": 3}}}, "unknown key 'mn'. Did you mean 'min'?"),
        ({"keep": {"words": {"min": "many"}}}, "is a number, or a date"),
        ({"keep": {"words": {"min": 3, "max": 2}}}, "nothing would be kept"),
        ({"keep": {"language": ["english"]}}, "'english' is none of the model's languages"),
        (
            {"keep": {"kind": {"min": "2020-01-01"}}},
            "web.jsonl:1: kind is 'news', and is compared with a date",
        ),
        ({"keep": {"words": {"one_of": []}}}, "lists no value"),
        ({"filters": ["gofer"]}, "Did you mean 'gopher'?"),
        ({"filters": [{"gopher": {"min_word": 1}}]}, "Did you mean 'min_words'?"),
        ({"scores": {"quality": "some/model"}}, "decides nothing"),
        ({"redact": ["names"]}, "'email', 'phone' or 'ip'"),
        ({"filters": ["gopher"], "format": "ids"}, "rules need documents of text"),
    ],
)
def test_mistakes_are_named(tmp_path, source, message):
    with pytest.raises(rayapp.UserError, match=re.escape(message)):
        curated(tmp_path, recipe_of(tmp_path, RECORDS, **source))


def test_lists_times_large_numbers_and_narrow_ones(tmp_path, capsys):
    columns = {
        "text": ["a", "b"],
        "tags": [["x", "nsfw"], []],
        "id": [2**60 + 1, 2**60],
        "price": ["1,5", "2"],
    }
    columns |= {
        "score": pyarrow.array([0.7, 0.6], "float32"),
        "day": [datetime(2020, 9, 13, 12), datetime(2020, 9, 14)],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet")
    recipe = recipe_of(tmp_path, [], path=str(tmp_path / "in.parquet"))
    for keep, expected in [
        ({"tags": {"none_of": ["nsfw"]}}, "b"),
        ({"metadata": {"tags": "x"}}, "a"),
        ({"id": {"none_of": [2**60 + 1]}}, "b"),
        ({"score": {"min": "0.7"}}, "a"),
        ({"day": {"min": "2020-09-13T00:00:00", "max": "2020-09-13"}}, "a"),
        ({"price": {"min": 1}}, "b"),
    ]:
        assert [one["text"] for one in curated(tmp_path, recipe, {"data.sources.web.keep": keep})[0]] == [
            expected
        ], keep
    assert "in.parquet:1 has '1,5'" in capsys.readouterr().out


def test_benchmarks_without_a_header_in_lines_or_with_json_inside(tmp_path):
    short, french = (
        "Which of these nine short words is the last?",
        "Où était né le général qui a traversé la mer en été?",
    )
    (tmp_path / "rows.csv").write_text(f'"{QUESTION}",a,b\nOther?,c,d\n')
    (tmp_path / "lines.txt").write_text(f"Another one?\n{short}\n")
    files = [
        str(tmp_path / "rows.csv"),
        str(tmp_path / "lines.txt"),
        write(tmp_path / "in.jsonl", [{"meta": json.dumps({"q": french})}]),
    ]
    texts = [f"{page(0)} {one} {page(1)}" for one in (QUESTION, short, french, "")]
    assert reasons(tmp_path, texts, {"decontaminate": files}) == ["decontaminate"] * 3 + [None]


def test_overrides_reach_into_the_short_forms(tmp_path):
    source = {
        "filters": ["gopher", "a:b"],
        "keep": {"metadata.score": {"min": 1, "max": 9}, "language": ["en"]},
    }
    recipe = recipe_of(tmp_path, [], {"deduplicate": "near", "decontaminate": ["x"]}, **source)
    overrides = ["filters.gopher.min_words=7", "keep.metadata.score.min=2", "keep.language=null"]
    data = load_recipe(
        recipe,
        [
            *(f"data.sources.web.{one}" for one in overrides),
            "data.deduplicate.bands=9",
            "data.decontaminate.words=8",
        ],
    ).data
    web = data.sources["web"]
    assert (web.filters.gopher.min_words, web.filters.functions) == (7, ["a:b"])
    assert {name: (one.min, one.max) for name, one in web.keep.items()} == {"metadata.score": (2, 9)}
    assert (
        data.deduplicate.method,
        data.deduplicate.bands,
        data.decontaminate.files,
        data.decontaminate.words,
    ) == ("near", 9, ["x"], 8)


def test_own_filters_and_scores(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "def short(r): return len(r['text']) < {}\ndef size(r): return len(r['text'])\ndef forgot(r): pass\ndef fails(r): r['x']\n"
    texts = ["a", "bbb", "ccccc"]
    for limit, expected in (2, [None, "own_rules:short", "own_rules:short"]), (9, [None] * 3):
        (tmp_path / "own_rules.py").write_text(code.format(limit))
        assert reasons(tmp_path, texts, filters=["own_rules:short"]) == expected
    assert "own_rules:short drops no document" in capsys.readouterr().out
    scored = {"scores": {"size": {"function": "own_rules:size"}}, "keep": {"size": {"min": 3}}}
    assert reasons(tmp_path, texts, **scored) == ["size", None, None]
    for name, message in (
        ("forgot", "gave None. It should return True or False"),
        ("fails", "failed at line 4 of own_rules.py: KeyError"),
    ):
        with pytest.raises(rayapp.UserError, match=f"web.jsonl:1: the filter own_rules:{name} {message}"):
            reasons(tmp_path, texts, filters=[f"own_rules:{name}"])


def test_a_classifier_scores_as_transformers_does(tmp_path, chat_model):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    labels = {0: "bad", 1: "fair", 2: "good"}
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    model = AutoModelForSequenceClassification.from_pretrained(
        chat_model, id2label=labels, pad_token_id=tokenizer.eos_token_id
    )
    model.save_pretrained(folder := tmp_path / "classifier")
    tokenizer.save_pretrained(folder)
    texts = [page(seed, 1)[: 10 + 3 * seed] for seed in range(12)]
    with torch.no_grad():
        scores = [
            model(**tokenizer(one, return_tensors="pt")).logits.softmax(-1)[0, 2].item() for one in texts
        ]
    threshold = sum(sorted(scores)[5:7]) / 2
    source = {
        "scores": {"quality": {"classifier": str(folder), "label": "good"}},
        "keep": {"quality": {"min": threshold}},
    }
    assert reasons(tmp_path, texts, **source) == [None if one > threshold else "quality" for one in scores]
    for name, message in (
        (folder, "set 'label' to one of the model's: bad, fair, good"),
        (chat_model, "no model for sequence"),
    ):
        with pytest.raises(rayapp.UserError, match=message):
            reasons(tmp_path, texts, **source | {"scores": {"quality": str(name)}})


def test_decontamination(tmp_path):
    answer, short = (
        " ".join(f"step{number}" for number in range(20)),
        "Which of these nine short words is the last?",
    )
    files = [
        write(
            tmp_path / "maths.jsonl",
            [{"question": QUESTION, "choices": {"text": [answer, "Yes, it is so."]}}],
        ),
        save(tmp_path / "quiz.csv", [{"id": 1, "q": short}, {"id": 2, "q": CHINESE}, {"id": 3, "q": THAI}]),
    ]
    found = [
        QUESTION.upper(),
        re.sub(r"[^\w ]", "", QUESTION),
        re.sub(r"[^\w]", " ", QUESTION),
        QUESTION.replace(" ", "\n"),
    ]
    found += [" ".join(answer.split()[3:16]), short, CHINESE[7:40], THAI[20:150]]
    clean = [" ".join(answer.split()[3:15]), "Yes, it is so.", short[:-6], GERMAN]
    texts = [f"{page(seed)} {one} {page(-seed - 1)}" for seed, one in enumerate(found + clean)]
    # The halves of a run in neighbouring documents.
    texts += [page(50) + " " + " ".join(answer.split()[:10]), " ".join(answer.split()[10:]) + " " + page(51)]
    assert reasons(tmp_path, texts, {"decontaminate": files}) == ["decontaminate"] * 8 + [None] * 6
    counts = json.loads((tmp_path / "out/curation.json").read_text())["sources"]["web"]["contaminated"]
    assert counts == {files[0]: 5, files[1]: 3}
    for files, message in (
        ([write(tmp_path / "tiny.jsonl", ["a b"])], "no field of 8 words"),
        (["absent"], "absent matches no file"),
    ):
        with pytest.raises(rayapp.UserError, match=f"data.decontaminate: .*{message}"):
            reasons(tmp_path, texts, {"decontaminate": files})


def test_a_rule_that_drops_nearly_everything(tmp_path):
    recipe = recipe_of(tmp_path, [page(0), *(f"Short {n}." for n in range(30))], filters=["gopher"])
    plan = rayapp.plan(recipe, local=True)
    assert (
        "web: gopher drops nearly everything: 30 of 31 documents, most of them by gopher.min_words"
        in plan.warnings[0]
    )
    with pytest.raises(rayapp.UserError, match=r"nothing to train on: gopher\.min_words drops 31 of its 31"):
        rayapp.prepare(recipe, ["data.sources.web.filters.gopher.min_words=999"], local=True)
