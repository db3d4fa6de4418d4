"""The samples of token files as indexable datasets, for a training loop of the user's own."""

import functools
import itertools
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.data.megatron.blends import BlendPlan
from rayapp.data.megatron.samples import SampleFormat, Samples, count_samples, split_ranges
from rayapp.data.order.batches import mask, usable_pad
from rayapp.data.read import mock
from rayapp.data.read.formats import Unreadable, read_ids
from rayapp.data.shards.megatron_files import TokenFiles
from rayapp.errors import UserError
from rayapp.recipe.blend_strings import DEFAULT_SPLIT, Blend, read_blend
from rayapp.recipe.data import Resets

_SPLITS = "train", "valid", "test"

Item = dict[str, Any]
BlendLike = str | os.PathLike[str] | Sequence[Any]


@dataclass(frozen=True)
class NullTokenizer:
    """Reads text as decimal ids, of which `eod` is the highest."""

    eod: int

    @property
    def vocab_size(self) -> int:
        return self.eod + 1

    def tokenize(self, text: str) -> list[int]:
        try:
            return read_ids(self.vocab_size, text).tolist()
        except Unreadable as error:
            raise UserError(f"For the null tokenizer, {error}.") from None

    def detokenize(self, ids: Sequence[int]) -> str:
        return " ".join(str(int(one)) for one in ids)


@dataclass(eq=False)
class GPTDataset:
    files: TokenFiles | mock.MockTokens
    samples: Samples
    end_id: int
    pad_id: int
    resets: Resets
    create_attention_mask: bool

    def __post_init__(self) -> None:
        self.document_index, self.shuffle_index = self.samples.document_index, self.samples.shuffle_index

    @property
    def sample_index(self) -> np.ndarray:
        return self.samples.sample_index

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int | None) -> Item:
        """The index None gives a filler item, which has no loss."""
        length = self.samples.format.length
        starts, lengths, _ = self.samples.pieces(np.array([range(len(self))[index or 0]]))
        tokens = self.files.read(list(zip(starts.tolist(), (starts + lengths).tolist(), strict=True)))
        # The row is one longer than the tokens, even if the last label is then padding.
        (ids,), (trained,), (positions,) = mask(
            tokens, np.array([len(tokens)]), length + 1, self.end_id, self.pad_id, self.resets.loss
        )
        columns, positions = np.arange(length), positions[:-1].astype(np.int64)
        item = {
            "tokens": ids[:-1],
            "labels": ids[1:].copy(),
            "loss_mask": (trained[1:] & (index is not None)).astype(np.float32),
            "position_ids": positions if self.resets.positions else columns,
        }
        if self.create_attention_mask:
            first = columns - positions if self.resets.attention else np.zeros_like(columns)
            item["attention_mask"] = ((columns > columns[:, None]) | (columns < first[:, None]))[None]
        return item


class BlendedDataset:
    def __init__(self, datasets: list[GPTDataset], prefixes: list[str], plan: BlendPlan) -> None:
        self.datasets, counts = datasets, list(map(len, datasets))
        self.dataset_index, self.dataset_sample_index = plan.indices(counts, prefixes, plan.length(counts))

    def __len__(self) -> int:
        return len(self.dataset_index)

    def __getitem__(self, index: int | None) -> Item:
        source = self.dataset_index[index or 0]
        inner = None if index is None else int(self.dataset_sample_index[index])
        return {"dataset_id": source} | self.datasets[source][inner]


def build_datasets(
    sizes: Sequence[int | None],
    *,
    tokenizer: Any,
    sequence_length: int,
    random_seed: int = 1234,
    blend: BlendLike | None = None,
    split: str | None = None,
    blend_per_split: Sequence[BlendLike | None] | None = None,
    multiple_validation_sets: bool = False,
    reset_position_ids: bool = False,
    reset_attention_mask: bool = False,
    eod_mask_loss: bool = False,
    create_attention_mask: bool = True,
    add_extra_token_to_sequence: bool = True,
    drop_last_partial_validation_sequence: bool = True,
    allow_ambiguous_pad_tokens: bool = False,
    mid_level_dataset_surplus: float = 0.005,
) -> list[Any]:
    """Builds the training, validation and test datasets, each with at least its size. An absent one is None.

    A size of None is one epoch. With no blend at all, the data is Megatron's mock corpus.
    """
    if sequence_length < 2 or len(sizes) != 3 or any(size and size < 0 for size in sizes):
        raise UserError("Give three sizes, each None or 0 and up, and a sequence_length of 2 or more.")
    if blend_per_split and (blend or split or len(blend_per_split) > 3):
        raise UserError("Give either a blend and a split, or up to three blends in blend_per_split.")
    end_id = tokenizer.eod if hasattr(tokenizer, "eod") else tokenizer.eos_token_id
    pad_id = _pad_id(tokenizer, end_id, allow_ambiguous_pad_tokens)
    resets = Resets(reset_position_ids, reset_attention_mask, eod_mask_loss)

    @functools.cache
    def opened(prefix: str) -> tuple[TokenFiles | mock.MockTokens, np.ndarray]:
        if prefix == mock.PATH:
            size = len(tokenizer) if hasattr(tokenizer, "__len__") else tokenizer.vocab_size
            return mock.MockTokens(size, end_id), mock.lengths()
        files = TokenFiles.open(storage.absolute(prefix))
        return files, files.lengths()

    def single(prefix: str, number: int, size: int | None) -> GPTDataset:
        files, lengths = opened(prefix)
        ids = range(len(lengths)) if blend_per_split else split_ranges(shares, len(lengths))[number]
        assert ids is not None
        keep_tail = number == 1 and not drop_last_partial_validation_sequence
        format = SampleFormat(sequence_length, int(add_extra_token_to_sequence), keep_tail)
        tokens, what = int(lengths[ids.start : ids.stop].sum()), f"The {_SPLITS[number]} split of {prefix}"
        samples = Samples(lengths, ids, count_samples(tokens, size, format, what), format, random_seed)
        return GPTDataset(files, samples, end_id, pad_id, resets, create_attention_mask)

    def build(number: int, given: BlendLike) -> Any:
        (prefixes, weights), size = _read(given), sizes[number]
        if blend_per_split and number == 1 and multiple_validation_sets and len(prefixes) > 1:
            return [single(prefix, number, size) for prefix in prefixes]
        alone = blend_per_split and len(prefixes) == 1
        plan = BlendPlan(len(prefixes), None if alone else weights, size, mid_level_dataset_surplus)
        made = [
            single(prefix, number, asked) for prefix, asked in zip(prefixes, plan.requests(), strict=True)
        ]
        return made[0] if plan.is_single else BlendedDataset(made, prefixes, plan)

    whole, shares = (mock.PATH, mock.SPLIT) if blend is None else (blend, split or DEFAULT_SPLIT)
    blends = blend_per_split or [None if one is None else whole for one in split_ranges(shares, 0)]
    built = [None if one is None else build(number, one) for number, one in enumerate(blends)]
    return [*built, None, None][:3]


def _read(blend: BlendLike) -> Blend:
    words: Any = [blend] if isinstance(blend, os.PathLike) else blend
    try:
        if len(words) == 2 and isinstance(words[0], list | tuple):
            prefixes, weights = words  # Megatron's own form.
            words = list(itertools.chain(*zip(weights, prefixes, strict=True))) if weights else prefixes
        return read_blend(words)
    except ValueError as error:
        raise UserError(f"Cannot read the blend {blend!r:.80}: {error}") from None


def _pad_id(tokenizer: Any, end_id: int, allow_ambiguous: bool) -> int:
    pad_id = getattr(tokenizer, "pad_token_id", None)
    others = [end_id, getattr(tokenizer, "bos_token_id", None)]
    if pad_id is not None and pad_id in others:
        outcome = "Wherever it stands, it has no loss and becomes 0" if allow_ambiguous else "It is not used"
        warnings.warn(f"The pad id {pad_id} is also another special token's. {outcome}.", stacklevel=3)
    return usable_pad(pad_id, others, allow_ambiguous)
