"""The whole recipe: its sections, the checks between them, and the defaults that depend on other keys."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, NonNegativeInt

from rayapp.recipe import objectives
from rayapp.recipe.cluster import Cluster
from rayapp.recipe.data import Data
from rayapp.recipe.evaluation import Evaluate, Quantize, task_metric
from rayapp.recipe.model import (
    DEFAULT_VOCAB_SIZE,
    MIN_VOCAB_SIZE,
    NULL_TOKENIZER,
    OWN_ATTENTIONS,
    Model,
    TokenizerTraining,
    TrainedTokenizer,
)
from rayapp.recipe.outputs import Export, Tracking
from rayapp.recipe.scaling import Scaling
from rayapp.recipe.section import Section, Text, switchable
from rayapp.recipe.sweep import Sweep
from rayapp.recipe.train import HIGHER_IS_BETTER, Train

DEFAULT_STEPS = 1000


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .+=,-]{0,199}", name) or name.lower() == "tokens":
        raise ValueError(
            f"{name!r} cannot name a run folder. Use letters, digits, '-', '_' and '.', "
            "and not 'tokens', which holds the shards."
        )
    return name


class Recipe(Section):
    name: Annotated[str, AfterValidator(_plain_name)] = "run"
    """The run lives in `{storage}/{name}`. For a recipe in a file, the default is the file's name."""
    storage: Text = "runs"
    """The folder, or `s3://` or `gs://` URI, that holds runs and the token shards that they share."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the order of rows and dropout."""
    tokenizer: Text | TrainedTokenizer | None = None
    """A hub name, a folder, a run, `null:N`, or `{train: ...}`. Default: the model's, its teacher's, or a trained one."""
    model: Model
    """The model to train: `pretrained` or `architecture`."""
    data: Data
    """The files to train on, and how they become rows of tokens."""
    train: Train = Train()
    """The objective, the length of the run, the optimizer, checkpoints and validation."""
    export: Export = Export()
    """How the final model is written."""
    evaluate: Evaluate = Evaluate()
    """What is measured after training."""
    quantize: Annotated[Quantize | None, switchable(Quantize)] = None
    """Also write an int8 copy of the model. `true` takes the defaults."""
    cluster: Cluster = Cluster()
    """The workers and their devices."""
    tracking: Tracking = Tracking()
    """The experiment trackers to log to."""
    sweep: Sweep | None = None
    """What `rayapp sweep` searches. Other commands ignore it."""
    scaling: Scaling | None = None
    """The ladder and the budget of `rayapp scaling`. Other commands ignore it."""

    def _conflicts(self) -> Iterator[str]:
        if self.train.epochs is not None and self.data.weighted:
            yield (
                "train.epochs sees every row equally often, so it takes no weights. "
                "Remove the weights from data.sources, or give train.steps."
            )
        if self.data.order != "rayapp" and self.train.epochs not in (None, 1):
            yield f"with data.order={self.data.order}, give train.steps, or train.epochs=1."
        if self.train.spec.takes_examples and (keys := self.data.pretraining_keys):
            yield f"data.{keys[0]} is for pretraining, and train.objective is {self.train.objective}."
        null = isinstance(self.tokenizer, str) and self.tokenizer.startswith(NULL_TOKENIZER)
        if null and not re.fullmatch(r"null:([1-9][0-9]{0,5}|1000000)", str(self.tokenizer)):
            yield "the null tokenizer is null:N, with its end-of-document id N from 1 to 1000000."
        if null and any(source.perturbation for source in self.data.sources.values()):
            yield "a 'perturbation' rewrites sentences of text, which the null tokenizer cannot read."
        if null and self.data.curated:
            yield "the rules of curation need text, which the null tokenizer cannot read."
        if self.model.pretrained and isinstance(self.tokenizer, TrainedTokenizer):
            yield (
                "a newly trained tokenizer means nothing to a pretrained model. "
                "Remove 'tokenizer' to use the model's own."
            )
        if self.model.lora and self.model.lora.embeddings and self.train.has_reference:
            yield "under LoRA the reference is the model without its adapter, so model.lora.embeddings must be false."
        if self.model.lora and self.train.expert_balancing == "bias":
            yield "model.lora leaves the routers as they are, so train.expert_balancing cannot be bias."
        if not self.train.spec.takes_examples and self.data.chat_template:
            yield "data.chat_template is for conversations. Set train.objective, for example to sft."
        if self.train.spec.reward_head and self.evaluate != Evaluate():
            yield "'evaluate' measures a language model, and a reward model writes no text."
        if self.best_task and self.train.early_stop:
            yield "train.early_stop goes by validation, and train.keep_best names a task, whose scores come later."
        if self.train.max_new_tokens >= self._sequence_length:
            yield "data.sequence_length must hold a prompt besides train.grpo.max_new_tokens."
        if self.train.spec.samples and self.cluster.row_workers > 1:
            yield (
                f"{self.train.objective} samples its own rows, and takes no cluster.tensor_parallel or "
                "cluster.context_parallel. Use cluster.parallelism=fsdp."
            )
        if self.train.teacher and (divided := [key for key, n in self.cluster.degrees.items() if n > 1]):
            yield (
                f"{self.train.objective} takes no cluster.{divided[0]}, which cannot divide the teacher. "
                "Use cluster.parallelism=fsdp, which shards both models."
            )
        if self.cluster.context_parallel > 1 and self.model.attention not in OWN_ATTENTIONS:
            yield f"cluster.context_parallel needs model.attention=auto, and not {self.model.attention}."
        if self.model.quantization and self.train.precision == "float8":
            yield "model.quantization and train.precision=float8 both replace the blocks' products. Choose one."

    @property
    def _sequence_length(self) -> int:
        given = not self.train.spec.takes_examples or "sequence_length" in self.data.model_fields_set
        return self.data.sequence_length if given else objectives.EXAMPLE_LENGTH

    @property
    def best_task(self) -> str | None:
        """The `TASK/METRIC` that `train.keep_best` names, unless it names a source or a metric of validation."""
        name = self.train.keep_best
        if not (self.evaluate.every and isinstance(name, str)) or name in self.data.sources:
            return None
        of_validation = name.removeprefix("validation_").partition("/")[0] in ("loss", *HIGHER_IS_BETTER)
        return None if of_validation else task_metric(name)

    @property
    def tokens_per_row(self) -> int:
        """The most tokens in a row, counting both sides of a pair."""
        return self.data.sequence_length * self.train.spec.sequences_per_row

    @classmethod
    def from_stored(cls, content: dict[str, Any]) -> "Recipe":
        """Load the recipe of a run or a sweep. Keys that were added since get values that keep its behaviour."""
        model = {"loader": "causal_lm"} | content["model"]
        if model.get("lora"):
            model["lora"] = {"experts": False} | model["lora"]
        train = {"expert_balancing": "none"} | content["train"]
        return cls.model_validate(content | {"model": model, "train": train})

    def continuing(self, earlier: "Recipe") -> "Recipe":
        """Where one of the keys of `from_stored` is `auto`, take the value that the earlier steps had."""
        model = _resolved(self.model, earlier.model, "loader")
        if model.lora and earlier.model.lora:
            model = model.model_copy(update={"lora": _resolved(model.lora, earlier.model.lora, "experts")})
        train = _resolved(self.train, earlier.train, "expert_balancing")
        return self.model_copy(update={"model": model, "train": train})

    def with_defaults(self) -> "Recipe":
        """Fill in the defaults that depend on other keys."""
        train: dict[str, Any] = {}
        data, spec = self.data, self.train.spec
        if self.model.pretrained:
            rate = spec.learning_rate * (objectives.LORA_RATE_FACTOR if self.model.lora else 1)
            train |= {"optimizer": "adamw", "learning_rate": float(f"{rate:.3g}")}
        if spec.takes_examples:
            train["batch_size"] = objectives.EXAMPLE_BATCH_SIZE
            data = data.model_copy(update={"sequence_length": self._sequence_length})
        train = {key: value for key, value in train.items() if key not in self.train.model_fields_set}
        if not (self.train.steps or self.train.epochs or self.train.tokens):
            one_epoch = spec.takes_examples and not data.weighted
            train |= {"epochs": 1.0} if one_epoch else {"steps": DEFAULT_STEPS}
        embeddings = (self.model.architecture or {}).get("vocab_size", DEFAULT_VOCAB_SIZE)
        size = embeddings if embeddings in range(MIN_VOCAB_SIZE, DEFAULT_VOCAB_SIZE) else DEFAULT_VOCAB_SIZE
        trained = TrainedTokenizer(train=TokenizerTraining(vocab_size=size))
        tokenizer = self.tokenizer or self.model.pretrained or self.train.teacher or trained
        return self.model_copy(
            update={"tokenizer": tokenizer, "data": data, "train": self.train.model_copy(update=train)}
        )


def _resolved(section: Any, earlier: Section, key: str) -> Any:
    is_auto = getattr(section, key) == "auto"
    return section.model_copy(update={key: getattr(earlier, key)}) if is_auto else section
