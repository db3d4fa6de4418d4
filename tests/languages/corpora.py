"""Tagged sentences, written as `It is/be/Sing late`, in the forms that taggers give."""

import json
import random

from tests.helpers import GPT2, WORDS


def words_in(sentence):
    for word in sentence.split():
        form, lemma, number = [*word.split("/"), None, None][:3]
        yield form, lemma, number and f"Mood=Ind|Number={number}|Person=3|Tense=Pres|VerbForm=Fin"


def conllu(sentences):
    blocks = (
        "".join(
            f"{place}\t{form}\t{lemma or '_'}\t_\t_\t{features or '_'}\t_\t_\t_\t_\n"
            for place, (form, lemma, features) in enumerate(words_in(one), 1)
        )
        for one in sentences
    )
    return "\n".join(blocks)


def tagged_json(sentences):
    annotations = [
        {
            "sent_text": " ".join(form for form, *_ in words_in(one)),
            "word_annotations": [
                dict(zip(["text", "lemma", "feats"], word, strict=True)) for word in words_in(one)
            ],
        }
        for one in sentences
    ]
    return json.dumps(
        [{"sent_annotations": annotations[:2]}, {"sent_annotations": annotations[2:]}], indent=1
    )


def study_recipe(folder):
    rng = random.Random(0)

    def some(count):
        verbs = "sees/see/Sing", "like/like/Plur"
        return conllu(
            f"cat {rng.choice(verbs)} {' '.join(rng.choices(WORDS[:5], k=5))}" for _ in range(count)
        )

    (folder / "test").mkdir()
    for name, count in ("train", 80), ("test/b", 3), ("test/a", 20):
        (folder / f"{name}.conllu").write_text(some(count), "utf-8")
    return {
        "storage": str(folder / "runs"),
        "tokenizer": {"train": {"vocab_size": 300}},
        "model": {"architecture": GPT2},
        "data": {
            "order": "documents",
            "sequence_length": 32,
            "split": "9,1",
            "sources": {"corpus": str(folder / "train.conllu")},
        },
        "train": {"steps": 4, "batch_size": 4, "precision": "float32", "checkpoint_every": 2},
        "study": {
            "languages": ["shuffle_local3", "hop_tokens4"],
            "also_test": ["hop_control"],
            "seeds": [0, 7],
            "position_embeddings": [True, False],
            "test": str(folder / "test"),
            "test_sentences": 6,
        },
    }
