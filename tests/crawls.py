"""Made-up pages for the tests of curation, and what became of them."""

import json
import random
from pathlib import Path

import rayapp
from rayapp.data.order.example_batches import reader_of
from rayapp.data.shards.corpus import TokenStream, read_tokens
from rayapp.data.tokenize.encoders import reference
from rayapp.pipeline.inputs import preview_corpus
from rayapp.recipe import load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start
from tests.helpers import LLAMA

NOUNS = """farmer river window garden teacher village letter winter market doctor bridge forest morning captain
kitchen island student mountain neighbour evening harbour painter library summer soldier valley engine""".split()  # noqa: SIM905
VERBS = "found watched followed carried painted visited opened crossed remembered described answered".split()  # noqa: SIM905
ADJECTIVES = "old quiet narrow bright careful distant heavy gentle famous simple early yellow".split()  # noqa: SIM905
GERMAN = (
    "Die kleine Stadt liegt am Ufer eines breiten Flusses, über den seit dem Mittelalter eine steinerne Brücke führt. "
    "Jeden Samstag kommen Bauern aus den umliegenden Dörfern, um auf dem Marktplatz ihr Gemüse zu verkaufen. "
    "Im Winter wird es früh dunkel. Dann sitzen viele Familien abends zusammen und erzählen einander Geschichten. "
    "Wer genauer hinsieht, entdeckt an fast jedem Haus eine Inschrift aus längst vergangenen Zeiten."
)
CHINESE = (
    "这座小城坐落在一条宽阔的河边，河上有一座中世纪修建的石桥。每到星期六，附近村庄的农民都会来到广场上出售蔬菜。"
    "冬天天黑得很早。许多家庭晚上围坐在一起讲故事。仔细观察的人几乎能在每栋房子上发现古老的铭文。"
)
THAI = (
    "เมืองเล็กแห่งนี้ตั้งอยู่ริมแม่น้ำสายกว้างซึ่งมีสะพานหินทอดข้ามมาตั้งแต่สมัยโบราณ ทุกวันเสาร์ชาวนาจากหมู่บ้านใกล้เคียงจะเดินทางมาขายผักที่ตลาด "
    "ในฤดูหนาวท้องฟ้ามืดเร็วกว่าปกติ หลายครอบครัวจึงนั่งล้อมวงเล่านิทานให้กันฟังในตอนเย็น ผู้ที่สังเกตอย่างละเอียดจะพบจารึกเก่าแก่บนบ้านเกือบทุกหลัง"
)


def page(seed, sentences=10):
    """English that passes the published rules, and is like no other seed's."""
    rng = random.Random(seed)

    def thing():
        return f"{rng.choice(ADJECTIVES)} {rng.choice(NOUNS)}"

    joins = ["and", "with", "of", "to", "near"]
    made = [
        f"The {thing()} {rng.choice(VERBS)} a {thing()} {rng.choice(joins)} {thing()}s."
        for _ in range(sentences)
    ]
    return "\n".join(" ".join(made[start : start + 3]) for start in range(0, sentences, 3))


def pages(count, first=0):
    return [page(seed) for seed in range(first, first + count)]


def write(path, records):
    lines = (json.dumps({"text": one} if isinstance(one, str) else one) + "\n" for one in records)
    Path(path).write_text("".join(lines))
    return str(path)


def recipe_of(folder, records, data=(), **source):
    return {
        "storage": str(folder / "runs"),
        "tokenizer": {"train": {"vocab_size": 300}},
        "model": {"architecture": LLAMA},
        "data": {
            "sequence_length": 32,
            "split": "1,0,0",
            "sources": {"web": {"path": write(folder / "web.jsonl", records), **source}},
        }
        | dict(data),
        "train": {"steps": 4, "batch_size": 4, "precision": "float32"},
    }


def written(folder):
    return [
        json.loads(line)
        for file in sorted(Path(folder).glob("*.jsonl"))
        for line in file.read_bytes().splitlines()
    ]


def curated(folder, recipe, overrides=(), source="web"):
    """The kept records and the dropped ones."""
    rayapp.curate(recipe, overrides, output=folder / "out", overwrite=True, local=True)
    return written(folder / "out/kept" / source), written(folder / "out/dropped" / source)


def reasons(folder, texts, data=(), **source):
    """Why each text is dropped, or None."""
    records = [{"text": text, "n": number} for number, text in enumerate(texts)]
    _, dropped = curated(folder, recipe_of(folder, records, data, **source))
    return list(map({one["n"]: one["reason"] for one in dropped}.get, range(len(texts))))


def corpus_of(recipe, overrides=()):
    checked = load_recipe(recipe, overrides)
    start = Start.of(checked)
    with Progress(open("/dev/null", "w")) as progress:
        return checked, preview_corpus(checked, start, progress, True), start.run.tokens_folder


def documents_in(corpus, folder, source="web", part="train"):
    """The texts of the token stream that a source's rows are cut from."""
    stream = TokenStream(getattr(corpus.sources[source], part))
    ids = read_tokens(list(stream.slices(0, stream.tokens)), corpus.tokenizer, folder).tolist()
    return reference(corpus.tokenizer, folder).decode(ids).split("<|endoftext|>")[:-1]


def examples_in(recipe, overrides=()):
    """The text of each example for training, and of each for validation."""
    checked, corpus, folder = corpus_of(recipe, overrides)
    reader, decode = reader_of(checked, corpus, folder), reference(corpus.tokenizer, folder).decode
    train = reader.read_steps(range(1, reader.order.steps + 1))
    return [
        sorted(decode(one.ids.tolist()) for batch in batches for one in batch.sequences)
        for batches in (train, reader.read_validation().values())
    ]
