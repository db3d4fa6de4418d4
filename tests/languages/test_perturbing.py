import io
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

import rayapp
from rayapp import languages
from rayapp.data.languages.rules import language
from rayapp.data.prepare.source_warnings import file_warnings
from rayapp.data.read import pieces
from rayapp.data.read.files import find_sources
from rayapp.data.read.sentences import sentences_in
from rayapp.recipe import Data
from rayapp.recipe.languages import LANGUAGES
from tests.chats import SIMPLE, make_tokenizer, refused, shared_data
from tests.helpers import GPT2, WORDS, hub_model
from tests.languages.corpora import conllu, tagged_json

R = S = 50257
P = 50258
EXAMPLES = {
    "shuffle_control": ("10 11 12 13 14 15 16 17 18 19 20 21", "30 31 32 33 34"),
    "shuffle_nondeterministic": ("19 12 17 14 15 21 10 13 16 20 18 11", "33 32 30 31 34"),
    "shuffle_deterministic21": ("17 18 15 14 11 10 20 16 19 13 21 12", "30 31 33 34 32"),
    "shuffle_deterministic57": ("13 18 16 12 21 10 19 17 14 11 20 15", "31 32 30 34 33"),
    "shuffle_deterministic84": ("14 21 18 13 10 11 17 20 12 15 19 16", "30 33 32 34 31"),
    "shuffle_local3": ("12 10 11 15 13 14 18 16 17 21 19 20", "32 30 31 33 34"),
    "shuffle_local5": ("12 14 13 10 11 17 19 18 15 16 20 21", "32 34 33 30 31"),
    "shuffle_local10": ("14 16 12 17 13 15 19 10 18 11 20 21", "32 34 33 30 31"),
    "shuffle_even_odd": ("10 12 14 16 18 20 11 13 15 17 19 21", "30 32 34 31 33"),
    "reverse_control": ("10 11 12 R 13 14 15 16 17 18 19 20 21", "30 31 32 33 R 34"),
    "reverse_partial": ("10 11 12 R 21 20 19 18 17 16 15 14 13", "30 31 32 33 R 34"),
    "reverse_full": ("21 20 19 18 17 16 15 14 13 R 12 11 10", "34 R 33 32 31 30"),
}
TAGGED = [
    "He likes/like/Sing my old friend Ann 's cat .",
    "Dogs bark/bark/Plur , and nobody really knows/know/Sing why they do it .",
    "It is/be/Sing n't very warm out here , Tom .",
    "It rains/rain/Sing today .",
    "Nobody came.",
    "Hi",
]
THIRD = "1026 1888 470 845 5814 503 994 S 837 4186 764"
HOPS = {
    "hop_control": [
        "1544 588 S 616 1468 1545 5506 338 3797 764",
        "35 18463 21405 P 837 290 8168 1107 760 S 1521 484 466 340 764",
        "1026 1888 470 S 845 5814 503 994 837 4186 764",
    ],
    "hop_tokens4": [
        "1544 588 616 1468 1545 5506 S 338 3797 764",
        "35 18463 21405 837 290 8168 1107 P 760 1521 484 466 340 S 764",
        THIRD,
    ],
    "hop_words4": [
        "1544 588 616 1468 1545 5506 338 S 3797 764",
        "35 18463 21405 837 290 8168 1107 760 P 1521 484 466 340 S 764",
        THIRD,
    ],
}


def ids_in(line):
    return [{"R": R, "S": S, "P": P}.get(word) or int(word) for word in line.split()]


@pytest.fixture
def gpt2():
    return hub_model("openai-community/gpt2")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A tokenizer for tests that need no real ids. It loads far faster than GPT-2's."""
    folder = tmp_path_factory.mktemp("tokenizer")
    make_tokenizer(folder, SIMPLE)
    return str(folder)


@pytest.fixture
def encode(small):
    tokenizer = Tokenizer.from_file(f"{small}/tokenizer.json")
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture
def marker(small):
    """The id of the first marker."""
    return Tokenizer.from_file(f"{small}/tokenizer.json").get_vocab_size()


def written(path):
    return list(map(ids_in, Path(path).read_text().splitlines()))


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_worked_examples(name):
    spoken = language(name)
    generator = np.random.default_rng(spoken.running_seed)
    made = [spoken.rule(list(ids), generator, [R]) for ids in (range(10, 22), range(30, 35))]
    assert made == list(map(ids_in, EXAMPLES[name]))
    assert (*EXAMPLES, *HOPS) == LANGUAGES


@pytest.mark.parametrize(("file", "spell"), [("g.conllu", conllu), ("g_parsed.json", tagged_json)])
def test_the_worked_hops(tmp_path, gpt2, file, spell):
    (tmp_path / file).write_text(spell(TAGGED))
    for split in ("test", "10M"):
        assert languages.perturb(
            list(HOPS), split, tmp_path / file, tmp_path, tokenizer=gpt2, local=True
        ) == (dict.fromkeys(HOPS, 4))
    for name, lines in HOPS.items():
        folder, affected, unaffected = (
            tmp_path / f"babylm_{name}",
            list(map(ids_in, lines)),
            [Tokenizer.from_file(f"{gpt2}/tokenizer.json").encode("Nobody came.").ids],
        )
        assert written(folder / "babylm_test_affected/g_affected.test") == affected
        assert written(folder / "babylm_test_unaffected/g_unaffected.test") == unaffected
        assert (
            folder / "babylm_test_unaffected_sents/g_unaffected_sents.test"
        ).read_text() == "Nobody came.\n"
        assert written(folder / "babylm_10M/g.train") == unaffected + affected
    assert not list(tmp_path.glob(".*"))


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Two genres in many pieces, with sentences that are dropped."""
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4000)
    monkeypatch.setattr(pieces, "_BATCH_CHARS", 200)
    rng = random.Random(0)
    lines = [" ".join(rng.choices(WORDS, k=rng.choice([1, 2, 5, 9, 9, 400]))) for _ in range(60)]
    (tmp_path / "in").mkdir()
    for name, some in ("b.txt", lines[30:]), ("a.txt", lines[:30]):
        (tmp_path / "in" / name).write_text("\n".join(some), "utf-8")
    return lines


def as_published(name, sentences, marker):
    generator = np.random.default_rng(21 if name == "reverse_full" else 0)
    for ids in sentences:
        if name == "reverse_full":
            ids.insert(generator.choice(len(ids) + 1), marker)
            yield from [ids[::-1]] * (len(ids) > 2)
        else:
            generator.shuffle(ids)
            yield from [ids] * (2 <= len(ids) <= 350)


def recipe_of(folder, tokenizer, **source):
    return {
        "storage": str(folder / "runs"),
        "tokenizer": tokenizer,
        "model": {"architecture": GPT2},
        "data": {
            "sequence_length": 8,
            "split": "1",
            "sources": {"text": {"path": str(folder / "in"), **source}},
        },
    }


def stored_sentences(recipe):
    from rayapp.data.shards.corpus import TokenStream, read_tokens
    from rayapp.pipeline.inputs import preview_corpus
    from rayapp.recipe import load_recipe
    from rayapp.reporting.progress import Progress
    from rayapp.runs.start import Start

    start = Start.of(checked := load_recipe(recipe))
    corpus = preview_corpus(checked, start, Progress(io.StringIO()), True)
    stream = TokenStream(corpus.sources["text"].train)
    tokens = read_tokens(list(stream.slices(0, stream.tokens)), corpus.tokenizer, start.run.tokens_folder)
    ends = np.flatnonzero(tokens == corpus.tokenizer.end_id)
    return [one[:-1].tolist() for one in np.split(tokens, ends[:-1] + 1)]


@pytest.mark.parametrize("name", ["shuffle_nondeterministic", "reverse_full"])
def test_a_generator_runs_on_through_all_pieces(tmp_path, corpus, small, encode, marker, name):
    expected = list(as_published(name, map(encode, corpus), marker))
    assert 20 < len(expected) < len(corpus)
    languages.perturb(
        name, "dev", [tmp_path / "in/b.txt", tmp_path / "in/a.txt"], tmp_path, tokenizer=small, local=True
    )
    folder = tmp_path / f"babylm_{name}/babylm_dev"
    assert written(folder / "a.dev") + written(folder / "b.dev") == expected

    recipe = recipe_of(tmp_path, small, perturbation=name)
    assert stored_sentences(recipe) == expected
    listed = [str(tmp_path / "in" / file) for file in ("b.txt", "a.txt")]
    assert stored_sentences(recipe_of(tmp_path, small, path=listed, perturbation=name)) == expected
    shards = sorted(tmp_path.glob("runs/tokens/*.shard"))
    assert len(shards) > 10
    for shard in shards[::3]:
        shard.unlink()
    assert stored_sentences(recipe) == expected
    (tmp_path / "in/0.txt").write_text("A new first sentence")
    assert stored_sentences(recipe) == list(
        as_published(name, map(encode, ["A new first sentence", *corpus]), marker)
    )


def test_a_treebank(tmp_path, gpt2, monkeypatch):
    path = shared_data("conllu/en_ewt-ud-dev.conllu")
    kept = languages.perturb(list(HOPS), "test", path, tmp_path, tokenizer=gpt2, local=True)
    assert len(set(kept.values())) == 1
    control, tokens, words = (written(next(tmp_path.glob(f"babylm_{name}/*_affected/*"))) for name in HOPS)
    assert len(control) > 300 and {S, P} <= {one for ids in control for one in ids}
    assert control != tokens != words
    for first, *others in zip(control, tokens, words, strict=True):
        for ids in others:
            assert [one for one in ids if one < S] == [one for one in first if one < S]
            assert sorted(ids) == sorted(first)

    monkeypatch.setattr(pieces, "PIECE_BYTES", 1 << 20)
    recipe = recipe_of(tmp_path, gpt2, path=str(path), perturbation="hop_words4")
    assert [ids for ids in stored_sentences(recipe) if max(ids) >= S] == words


def test_conllu_without_its_text_is_spelled_from_the_forms(tmp_path, small, encode):
    rows = [("1-2", "It's", "_"), ("1", "It", "_"), ("2", "'s", "_"), ("2.1", "x", "_")]
    rows += [("3", "late", "SpaceAfter=No"), ("4", ".", "_")]
    block = "".join("\t".join([number, form, *"_______", misc]) + "\r\n" for number, form, misc in rows)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/g.conllu").write_bytes(
        f"\ufeff# id\r\n{block}\r\n# text = Own = text\r\n{block}".encode()
    )
    expected = [encode("It's late."), encode("Own = text")]
    assert stored_sentences(recipe_of(tmp_path, small, perturbation="shuffle_control")) == expected
    assert stored_sentences(recipe_of(tmp_path, small)) == expected


def test_prose_is_cut_into_sentences():
    text = 'Mr. Fox ran. "Stop!" she said. So did I. J. Doe won 3.5 points... 2 left\nNext'
    assert [one.text for one in sentences_in({"text": text}, "text", False, False)] == [
        *("Mr. Fox ran.", '"Stop!" she said.', "So did I.", "J. Doe won 3.5 points...", "2 left", "Next"),
    ]


def test_a_function_of_ones_own(tmp_path, corpus, small, encode, marker, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = (
        "def turn(ids, generator, markers):\n    return None if len(ids) > 9 else [*markers, *ids[::-1]]\n"
    )
    source += "turn.markers = ['§§']\ndef wild(ids, *_):\n    return [10**6]\n"
    Path("own_language.py").write_text(source, "utf-8")
    expected = [[marker, *ids[::-1]] for ids in map(encode, corpus) if 1 < len(ids) <= 9]
    assert 5 < len(expected) < len(corpus)
    assert stored_sentences(recipe_of(tmp_path, small, perturbation="own_language:turn")) == expected
    languages.perturb("own_language:turn", "10M", "in", "out", tokenizer=small, local=True)
    assert [
        ids
        for file in sorted(Path("out/babylm_own_language.turn/babylm_10M").iterdir())
        for ids in written(file)
    ] == expected
    monkeypatch.setattr(language("own_language:turn").rule, "markers", ["§"])
    with refused("'§' is an ordinary token"):
        languages.perturb("own_language:turn", "10M", "in", "out", tokenizer=small, local=True)
    with refused("a.txt:1: the perturbation own_language:wild failed: it gave an id outside"):
        languages.perturb("own_language:wild", "10M", "in", "out", tokenizer=small, local=True)


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("hop_control", "g.txt", "It rains", "g.txt:1: a hop language needs tagged words"),
        (
            "hop_control",
            "g.conllu",
            conllu(["a b", "It is/be/Dual x"]),
            "g.conllu:4: the verb 'is' has Number=Dual",
        ),
        ("hop_control", "g.conllu", conllu(["a b"]).replace("\t", " "), "g.conllu:1: a line of CoNLL-U has"),
        ("hop_control", "g.conllu", conllu(["a b"]) * 2, "g.conllu:3: word 3 is due"),
        ("hop_control", "g.json", '[{"sent_annotations": [{}]}]', "'sent_text'"),
        ("shuffle_control", "g.jsonl", '{"body": "a b"}', "no column 'text'"),
        ("shuffle_control", "g.txt", "", "is empty"),
        ("shuffle_control", "g.txt", "a\nb", "no sentence that shuffle_control keeps|is empty"),
        ("shufle_control", "g.txt", "a b", "Did you mean 'shuffle_control'"),
    ],
)
def test_mistakes(tmp_path, small, name, file, content, message):
    (tmp_path / file).write_text(content)
    with refused(message):
        languages.perturb(name, "dev", tmp_path / file, tmp_path / "out", tokenizer=small, local=True)
    assert not list(tmp_path.glob("out/*"))
    with refused(message):
        rayapp.prepare(recipe_of(tmp_path, small, path=str(tmp_path / file), perturbation=name), local=True)


def test_present_verbs_that_lack_number_and_person_are_counted(tmp_path, small, capsys):
    sentences = [
        "She stacks/stack/Sing the hay in the old barn",
        "They stack/stack/Plur the hay in the old barn",
    ]
    path = tmp_path / "g.conllu"
    path.write_text(conllu(sentences).replace("Number=Plur|Person=3|", ""))
    languages.perturb("hop_control", "test", path, tmp_path / "out", tokenizer=small, local=True)
    assert "in the input, 1 present verb has no Number or no Person" in capsys.readouterr().out
    data = Data(sources={"s": {"path": str(path), "perturbation": "hop_words4"}})
    (warning,) = file_warnings(data, find_sources(data, ["s"], "/unused"))
    assert "the first 2 sentences" in warning and "1 present verb has" in warning
