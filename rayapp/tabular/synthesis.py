"""Write a table of random cells, in columns of any of the thirteen types."""

import codecs
import csv
import datetime
import io
import itertools
import os
import random
import string
import uuid
import wave
from collections import Counter
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rayapp import storage
from rayapp.errors import UserError
from rayapp.recipe.loading import checked, parse_yaml
from rayapp.recipe.section import Text
from rayapp.tabular.config.section import ConfigSection, mapping, unsupported
from rayapp.tabular.data.sheet import MISSING

_SAMPLES_PER_SECOND = 16_000

Count = Annotated[int, Field(ge=1, le=1_000_000)]
Side = Annotated[int, Field(ge=1, le=8192)]


class Column(ConfigSection):
    name: Text
    type: str
    vocab_size: Count = 10
    max_len: Count | None = None
    min_len: Annotated[int, Field(ge=0)] | None = None
    min: float = 0
    max: float = 1
    prob: Annotated[float, Field(ge=0, le=1)] = 0.5
    cycle: bool = False
    vector_size: Count = 10
    datetime_format: Text = "%m-%d-%Y"
    audio_file_length_limit_in_s: Annotated[float, Field(gt=0, le=3600)] = 1
    height: Side = 28
    width: Side = 28
    num_channels: Annotated[int, Field(ge=1, le=4)] = 1
    destination_folder: Text | None = None

    @model_validator(mode="after")
    def _require_ordered_ends(self) -> Self:
        if self.min > self.max or (self.type == "sequence" and (self.min_len or 0) > self.longest):
            raise ValueError("'min' may not be above 'max', nor 'min_len' above 'max_len'.")
        return self

    @property
    def longest(self) -> int:
        return self.max_len or (3 if self.type in ("set", "bag") else 10)


class Cells:
    """Draws a column's cells. Each type has a method of its name."""

    def __init__(self, column: Column, folder: str) -> None:
        self._column, self._folder = column, storage.lasting(column.destination_folder or folder)
        words: set[str] = set()
        while len(words) < column.vocab_size:
            word = "".join(random.choices(string.ascii_letters, k=random.randint(2, 10)))
            words |= {word} - {*MISSING}  # It would be read back as an empty cell.
        self._words = list(words)
        self._cycle = itertools.cycle(self._words)

    def number(self) -> float:
        return random.uniform(self._column.min, self._column.max)

    def binary(self) -> bool:
        return random.random() < self._column.prob

    def category(self) -> str:
        return next(self._cycle) if self._column.cycle else random.choice(self._words)

    def sequence(self) -> str:
        shortest = self._column.min_len
        return self._some_words(self._column.longest if shortest is None else shortest)

    def text(self) -> str:
        return self._some_words(self._column.longest - self._column.longest // 5)

    def set(self) -> str:
        count = random.randint(0, min(self._column.longest, len(self._words)))
        return " ".join(random.sample(self._words, count))

    def bag(self) -> str:
        return self._some_words(0)

    def timeseries(self) -> str:
        count = max(1, self._column.longest - random.randint(0, 2))
        return " ".join(str(self.number()) for _ in range(count))

    def vector(self) -> str:
        return " ".join(str(random.uniform(0, 100)) for _ in range(self._column.vector_size))

    def date(self) -> str:
        day = random.randint(1900, 2099), random.randint(1, 12), random.randint(1, 28)
        moment = datetime.datetime(*day) + datetime.timedelta(seconds=random.randrange(24 * 3600))
        return moment.strftime(self._column.datetime_format)

    def h3(self) -> int:
        resolution = random.randint(0, 15)
        index = (1 << 7 | resolution) << 7 | random.randint(0, 121)
        for level in range(15):
            index = index << 3 | (random.randint(0, 6) if level < resolution else 7)
        return index

    def audio(self) -> str:
        samples = round(self._column.audio_file_length_limit_in_s * _SAMPLES_PER_SECOND)
        with wave.open(content := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, _SAMPLES_PER_SECOND, samples, "NONE", ""))
            sound.writeframes(random.randbytes(2 * samples))
        return self._saved(content, "wav")

    def image(self) -> str:
        from PIL import Image

        column, content = self._column, io.BytesIO()
        mode = ("L", "LA", "RGB", "RGBA")[column.num_channels - 1]
        noise = random.randbytes(column.width * column.height * column.num_channels)
        Image.frombytes(mode, (column.width, column.height), noise).save(content, "PNG")
        return self._saved(content, "png")

    def _some_words(self, fewest: int) -> str:
        return " ".join(random.choices(self._words, k=random.randint(fewest, self._column.longest)))

    def _saved(self, content: io.BytesIO, extension: str) -> str:
        uri = storage.join(self._folder, f"{uuid.uuid4().hex}.{extension}")
        storage.write_bytes(uri, content.getvalue())
        return uri


TYPES = [name for name in vars(Cells) if not name.startswith("_")]


def write_random_table(columns: list[Column], rows: int, output: str) -> None:
    media = f"{os.path.splitext(output)[0]}_media"
    makers = [getattr(Cells(column, media), column.type) for column in columns]
    with storage.atomic_writer(output) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file), lineterminator="\n")
        writer.writerow(column.name for column in columns)
        writer.writerows([make() for make in makers] for _ in range(rows))


def read_columns(features: str | None) -> list[Column]:
    if features is None:
        listed = [{"type": kind} for kind in TYPES if kind not in ("audio", "image") for _ in range(2)]
    else:  # YAML allows no tab between items, and a line break that the shell has not removed is none.
        listed = parse_yaml(features.expandtabs().replace("\\\n", "\n"), "--features")
    if not (isinstance(listed, list) and listed):
        raise UserError("--features is a list, such as '[{name: title, type: text}]'.")
    columns, counts = [], Counter[str]()
    for feature in listed:
        given = _with_colons_split(mapping(feature, "--features"))
        if (kind := given.get("type")) not in TYPES:
            raise unsupported(f"--features: the type of {given.get('name', 'a feature')}", kind, TYPES)
        counts[kind] += 1
        settings = {"name": f"{kind}_{counts[kind]}"}
        for part in ("preprocessing", "encoder", "decoder"):
            settings |= _with_colons_split(mapping(given.get(part), f"--features: {part}"))
        columns.append(checked(Column, settings | given, f"--features: {(settings | given)['name']}"))
    (name, count), *_ = Counter(column.name for column in columns).most_common(1)
    if count > 1:
        raise UserError(f"--features: two features are named {name!r}.")
    return columns


def _with_colons_split(content: dict[str, Any]) -> dict[str, Any]:
    """Mend {type:text}, which YAML reads as one key without a value."""
    glued = [key for key, value in content.items() if value is None and ":" in key]
    apart = parse_yaml("{" + ", ".join(key.replace(":", ": ", 1) for key in glued) + "}", "--features")
    return {key: value for key, value in (content | apart).items() if value is not None}
