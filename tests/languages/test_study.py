import csv
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayapp import languages
from rayapp.languages.results import geometric_mean_perplexity, margin_of_error
from rayapp.languages.studies import as_sweep
from rayapp.recipe import Draft
from rayapp.recipe.languages import Study
from tests.chats import refused
from tests.helpers import ROOT, WORDS
from tests.languages.corpora import study_recipe


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_means():
    assert geometric_mean_perplexity(np.array([1.0, 3.0])) == pytest.approx(7.389, abs=1e-3)
    for degrees, quantile in (1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042):
        values = np.arange(degrees + 1.0)
        standard_error = values.std(ddof=1) / math.sqrt(len(values))
        assert margin_of_error(values) / standard_error == pytest.approx(quantile, abs=1e-3)


def test_a_study_scores_as_plain_transformers_does_and_resumes(tmp_path):
    recipe = study_recipe(tmp_path)
    result = languages.study(recipe, local=True)
    folder = Path(result.folder)
    assert len(list(folder.glob("perplexity_results/*/*.csv"))) == 2 * 2 * 2 + 2 * 2
    assert len(list(folder.glob("hop_surprisal_results/*/*.csv"))) == 2 * 2

    cell = "hop_tokens4", "7", "false"
    trial = next(row["trial"] for row in table(folder / "trials.csv") if tuple(row.values())[4:7] == cell)
    model = AutoModelForCausalLM.from_pretrained(folder / "trials" / trial / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder / "trials" / trial / "model")
    languages.perturb(
        cell[0], "test", tmp_path / "test", tmp_path, tokenizer=tokenizer.name_or_path, local=True
    )
    generator, sample = np.random.default_rng(7), []
    for file in sorted(tmp_path.glob("babylm_hop_tokens4/babylm_test_affected/*")):
        lines = [list(map(int, line.split())) for line in file.read_text().splitlines()]
        sample += (
            lines if len(lines) < 6 else [lines[n] for n in generator.choice(len(lines), 6, replace=False)]
        )
    assert len(sample) == 6 + 3

    def losses(ids):
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")

    name = "hop_tokens4_100M_no_positional_encodings/randinit_seed7"
    perplexities = table(folder / f"perplexity_results/{name}_test_hop_tokens4.csv")
    surprisals = table(folder / f"hop_surprisal_results/{name}.csv")
    assert list(perplexities[0]) == ["", "Sentences", "Perplexities (ckpt 2)", "Perplexities (ckpt 4)"]
    for ids, scored, hopped in zip(sample, perplexities, surprisals, strict=True):
        assert scored["Sentences"] == hopped["Sentences with Marker"] == tokenizer.decode(ids)
        assert float(scored["Perplexities (ckpt 4)"]) == pytest.approx(
            losses(ids).mean().exp().item(), rel=1e-4
        )
        place = next(place for place, one in enumerate(ids) if tokenizer.decode(one) in "🅂🄿")
        without = ids[:place] + ids[place + 1 :]
        assert hopped["Sentences without Marker"] == tokenizer.decode(without)
        for column, tokens in ("Marker", ids), ("No Marker", [*without, tokenizer.eos_token_id]):
            bits = losses(tokens)[place - 1].item() / math.log(2)
            assert float(hopped[f"{column} Token Surprisals (ckpt 4)"]) == pytest.approx(bits, rel=1e-4)

    key = "perplexity", "hop_tokens4", "hop_tokens4", False
    (curve,) = (one for one in result.curves if tuple(vars(one).values())[:4] == key)
    own = [math.log(float(row["Perplexities (ckpt 4)"])) for row in perplexities]
    assert curve.steps == [2, 4] and curve.by_seed[7][-1] == pytest.approx(math.exp(np.mean(own)))
    assert curve.margin[-1] == pytest.approx(
        12.706 * abs(curve.by_seed[7][-1] - curve.by_seed[0][-1]) / 2, rel=1e-3
    )
    assert "hop_tokens4" in (folder / "curves.svg").read_text("utf-8")

    done = {file: file.stat().st_mtime_ns for file in folder.glob("trials/*/*/*")}
    next(folder.glob("trials/*/sentence-losses/*")).unlink()
    more = languages.study(
        recipe, {"study.seeds": [0, 7, 9], "study.position_embeddings": [False]}, local=True
    )
    assert (
        sum(file.exists() and file.stat().st_mtime_ns == time for file, time in done.items()) >= len(done) - 1
    )
    (longer,) = (one for one in more.curves if tuple(vars(one).values())[:4] == key)
    assert longer.by_seed == curve.by_seed | {9: longer.by_seed[9]}


def test_the_test_share_of_prose_with_text_that_looks_like_a_formula(tmp_path):
    rng = random.Random(0)
    lines = [f"=1+{number} {' '.join(rng.choices(WORDS, k=4))}" for number in range(100)]
    (tmp_path / "lines.txt").write_text("\n".join(lines), "utf-8")
    overrides = {"data.sources.corpus": str(tmp_path / "lines.txt"), "data.split": "80,10,10"}
    overrides["study"] = {"languages": ["shuffle_control"], "seeds": [0]}
    result = languages.study(study_recipe(tmp_path), overrides, local=True)
    (file,) = Path(result.folder).glob("perplexity_results/*/*.csv")
    assert [row["Sentences"] for row in table(file)] == [f"'{line}" for line in lines[90:]]
    assert result.curves[0].margin is None


def test_a_study_is_not_scored_on_what_it_trains_on_or_on_another_rule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = study_recipe(tmp_path)
    recipe["study"] = {"languages": ["study_rule:same"], "seeds": [0], "test": "test/b.conllu"}
    Path("train.conllu").rename("test/train.conllu")
    recipe["data"]["sources"] = "test"
    Path("study_rule.py").write_text("def same(ids, *_):\n    return ids\n")
    with refused("b.conllu is in study.test and in the source"):
        languages.study(recipe, local=True)
    assert languages.study(recipe, ["data.sources.test.exclude=b.*"], local=True).curves
    Path("study_rule.py").write_text("def same(ids, *_):\n    return ids[::-1]\n")
    with refused("study_rule:same has changed"):
        languages.study(recipe, ["data.sources.test.exclude=b.*"], local=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"study": None}, "languages is required"),
        ({"study.test": [], "data.split": "9,1"}, "study.test names the files"),
        ({"study.test": "absent"}, "absent matches no file"),
        ({"train.checkpoint_every": None}, "train.checkpoint_every"),
        ({"study.also_test": ["reverse_full"]}, "reverse_full has other markers"),
    ],
)
def test_mistakes_are_found_before_training(tmp_path, overrides, message):
    with refused(message):
        languages.study(study_recipe(tmp_path), overrides, local=True)
    assert not list(tmp_path.glob("runs/*/trials"))


@pytest.mark.parametrize(("name", "trials"), [("paper", 150), ("mini", 27)])
def test_the_shipped_studies(name, trials):
    draft = Draft.read(ROOT / f"configs/languages-{name}.yaml")
    space, _ = as_sweep(draft, Study(**draft.content["study"]))
    assert math.prod(len(one.grid) for one in space.parameters.values()) == trials
