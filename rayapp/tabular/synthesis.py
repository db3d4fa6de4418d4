"""Write a table of random cells, in columns of any of the thirteen types."""

import codecs
import csv
import datetime
import io
import os
import random
import string
import uuid
import wave
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rayapp import storage
from rayapp.errors import UserError
from rayapp.recipe.loading import checked, parse_yaml
from rayapp.recipe.section import Text
from rayapp.tabular.config.section import ConfigSection, mapping, unsupported
from rayapp.tabular.data.sheet import MISSING

_WORD_TYPES = ["category", "sequence", "text", "set", "bag"]
TYPES = ["number", "binary", *_WORD_TYPES, "timeseries", "vector", "date", "h3", "audio", "image"]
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


def write_random_table(columns: list[Column], rows: int, output: str) -> None:
    media = f"{os.path.splitext(output)[0]}_media"
    with storage.atomic_writer(output) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file), lineterminator="\n")
        writer.writerow(column.name for column in columns)
        writer.writerows(zip(*(_cells(column, rows, media) for column in columns), strict=True))


def _cells(column: Column, rows: int, media_folder: str) -> Iterator[Any]:
    if column.type in _WORD_TYPES:
        words = _random_words(column.vocab_size)
        return (_word_cell(column, words, row) for row in range(rows))
    folder = storage.lasting(column.destination_folder or media_folder)
    return (_cell(column, folder) for _ in range(rows))


def _random_words(count: int) -> list[str]:
    words: set[str] = set()
    while len(words) < count:
        word = "".join(random.choices(string.ascii_letters, k=random.randint(2, 10)))
        words |= {word} - {*MISSING}  # It would be read back as an empty cell.
    return list(words)


def _word_cell(column: Column, words: list[str], row: int) -> str:
    longest = column.longest
    if column.type == "category":
        return words[row % len(words)] if column.cycle else random.choice(words)
    if column.type == "set":
        return " ".join(random.sample(words, random.randint(0, min(longest, len(words)))))
    min_len = longest if column.min_len is None else column.min_len
    shortest = {"sequence": min_len, "text": longest - longest // 5, "bag": 0}[column.type]
    return " ".join(random.choices(words, k=random.randint(shortest, longest)))


def _cell(column: Column, media_folder: str) -> Any:
    match column.type:
        case "number":
            return random.uniform(column.min, column.max)
        case "binary":
            return random.random() < column.prob
        case "timeseries":
            count = max(1, column.longest - random.randint(0, 2))
            return " ".join(str(random.uniform(column.min, column.max)) for _ in range(count))
        case "vector":
            return " ".join(str(random.uniform(0, 100)) for _ in range(column.vector_size))
        case "date":
            day = random.randint(1900, 2099), random.randint(1, 12), random.randint(1, 28)
            moment = datetime.datetime(*day) + datetime.timedelta(seconds=random.randrange(24 * 3600))
            return moment.strftime(column.datetime_format)
        case "h3":
            resolution = random.randint(0, 15)
            index = (1 << 7 | resolution) << 7 | random.randint(0, 121)
            for level in range(15):
                index = index << 3 | (random.randint(0, 6) if level < resolution else 7)
            return index
    return _write_noise(column, media_folder)


def _write_noise(column: Column, folder: str) -> str:
    """Write a random sound or image, and return its path."""
    content = io.BytesIO()
    if column.type == "audio":
        samples = round(column.audio_file_length_limit_in_s * _SAMPLES_PER_SECOND)
        with wave.open(content, "wb") as sound:
            sound.setparams((1, 2, _SAMPLES_PER_SECOND, samples, "NONE", ""))
            sound.writeframes(random.randbytes(2 * samples))
    else:
        from PIL import Image

        mode = ("L", "LA", "RGB", "RGBA")[column.num_channels - 1]
        noise = random.randbytes(column.width * column.height * column.num_channels)
        Image.frombytes(mode, (column.width, column.height), noise).save(content, "PNG")
    uri = storage.join(folder, f"{uuid.uuid4().hex}.{'wav' if column.type == 'audio' else 'png'}")
    storage.write_bytes(uri, content.getvalue())
    return uri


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
