"""The `data` section."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator, model_validator

from rayapp.recipe.blend_strings import with_named_sources
from rayapp.recipe.curation import DecontaminateKey, DeduplicateKey
from rayapp.recipe.section import Paths, Section, Text
from rayapp.recipe.source import Source

_RESET_KEYS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
_MEGATRON_KEYS = (
    *("add_extra_token_to_sequence", "drop_last_partial_validation_sequence"),
    *("allow_ambiguous_pad_tokens", "mid_level_dataset_surplus"),
)


class Resets(NamedTuple):
    """What starts anew with each document in a row."""

    positions: bool = False
    attention: bool = False
    loss: bool = False


def shares_of(split: str) -> list[Fraction]:
    shares = [Fraction(part) for part in split.split(",")]
    return [share / sum(shares) for share in shares]


class Data(Section):
    sources: Annotated[dict[Text, Source], Field(min_length=1)]
    """Each source by its name: its keys, or just its path. Or a Megatron blend, such as `0.3 web 0.7 books`."""
    sequence_length: Annotated[int, Field(ge=2)] = 256
    """Tokens in a row, or in each side of a pair. In post-training the default is 1024."""
    split: str = "990,9,1"
    """The shares for training, validation and test, of each source without `validation` files."""
    isolate_documents: bool = False
    """Documents that share a row do not attend to each other, and each starts at position 0."""
    on_bad_record: Literal["error", "skip"] = "error"
    """`skip` counts bad records and goes on."""
    deduplicate: DeduplicateKey = None
    """`exact` or `near`: train on one copy of each document, in all sources together."""
    decontaminate: DecontaminateKey = None
    """Files or tasks of benchmarks. Documents that share a long run of words with one are dropped."""
    packing: bool = True
    """For SFT, fill each row with whole examples. `false` gives each example its own row."""
    chat_template: Text | None = None
    """`chatml`, a model, a file or Jinja text. Default: the tokenizer's."""
    end_of_turn: Text | None = None
    """The text that closes a reply. Default: learnt from the chat template."""
    template_arguments: dict[Text, Any] = {}
    """Variables for the chat template."""
    special_tokens: Paths = []
    """Special tokens, such as `<think>`, that stay tokens where a record spells them."""
    markers: Paths = []
    """Tokens to add to the tokenizer, besides those of the sources' perturbations."""
    order: Literal["rayapp", "megatron", "documents"] = "rayapp"
    """The order of rows. `megatron` and `documents` shuffle documents before they are cut into rows."""
    reset_position_ids: bool = False
    """Each document in a row starts at position 0."""
    reset_attention_mask: bool = False
    """Documents that share a row do not attend to each other."""
    eod_mask_loss: bool = False
    """The prediction that is made at an end-of-document token has no loss."""
    add_extra_token_to_sequence: bool = True
    """With `order: megatron`, a row's last position predicts the first token of the next sample."""
    drop_last_partial_validation_sequence: bool = True
    """With `order: megatron`, `false` pads and keeps the last, short sample of validation."""
    allow_ambiguous_pad_tokens: bool = False
    """With `order: megatron`, use the pad id even if it is also the BOS or EOS id."""
    mid_level_dataset_surplus: Annotated[float, Field(ge=0, le=100)] = 0.005
    """With `order: megatron`, the share of spare samples that each source of a weighted blend is built with."""

    @model_validator(mode="before")
    @classmethod
    def _blend_strings(cls, content: Any) -> Any:
        return with_named_sources(content) if isinstance(content, dict) else content

    @field_validator("sources", mode="before", json_schema_input_type=dict[Text, Source | Paths] | Text)
    @classmethod
    def _path_shorthand(cls, sources: Any) -> Any:
        if not isinstance(sources, dict):
            raise ValueError("name each source, as in {stories: {path: data/stories}}.")
        return {name: {"path": one} if isinstance(one, str | list) else one for name, one in sources.items()}

    @field_validator("split", mode="before", json_schema_input_type=Paths)
    @classmethod
    def _three_shares(cls, split: Any) -> str:
        parts = [str(part).strip() for part in (split if isinstance(split, list) else str(split).split(","))]
        if not (1 <= len(parts) <= 3 and all(re.fullmatch(r"\d+(\.\d+)?", part) for part in parts)):
            raise ValueError(f"give the train, validation and test shares, as in '990,9,1', not {split!r}.")
        if float(parts[0]) == 0:
            raise ValueError("the first share is for training and must be above 0.")
        return ",".join([*parts, "0", "0"][:3])

    def _conflicts(self) -> Iterator[str]:
        if not (weights := [source.weight for source in self.sources.values() if source.path]):
            yield "no source has a 'path' to train on."
        for start in self.phase_starts:
            if not any(source.weight_after(start) for source in self.sources.values()):
                yield f"every source has weight 0 from step {start + 1} on."
        if self.order != "megatron" and (changed := self._changed(_MEGATRON_KEYS)):
            yield f"{changed[0]!r} applies only with 'order: megatron'."
        if self.order != "rayapp" and self.weighted and not all(isinstance(w, float) and w for w in weights):
            yield f"with 'order: {self.order}', every source or none has a weight: one number above 0."

    @property
    def pretraining_keys(self) -> list[str]:
        """The keys that are set and apply only to pretraining."""
        perturbed = [f"sources.{name}.perturbation" for name, one in self.sources.items() if one.perturbation]
        return self._changed(("order", *_RESET_KEYS)) + perturbed

    @property
    def curated(self) -> list[str]:
        """The sources that a rule applies to."""
        everywhere = self.deduplicate or self.decontaminate
        return [name for name, one in self.sources.items() if everywhere or one.has_rules]

    @property
    def extra_tokens(self) -> int:
        """The tokens at the end of a row that are predicted, but not given to the model."""
        return int(self.order == "megatron" and self.add_extra_token_to_sequence)

    @property
    def resets(self) -> Resets:
        return Resets(*(self.isolate_documents or getattr(self, key) for key in _RESET_KEYS))

    @property
    def split_shares(self) -> list[Fraction]:
        return shares_of(self.split)

    @property
    def weighted(self) -> bool:
        return any(source.path and source.weight is not None for source in self.sources.values())

    @property
    def phase_starts(self) -> list[int]:
        """The step counts at which any source's weight is set."""
        return sorted({start for source in self.sources.values() for start in source.weight_schedule})
