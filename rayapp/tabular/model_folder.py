"""Where each part of a declarative model's `model/` folder lives. See docs/storage.md."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

from rayapp import storage
from rayapp.errors import UserError
from rayapp.runs.events import EpochDone
from rayapp.runs.folder import RunFolder, TrainingFolder
from rayapp.runs.model_names import noting_edits
from rayapp.tabular.config.schema import Config, read_config
from rayapp.tabular.config.section import differences
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.metadata import require_compatible_metadata

FORMAT = 1
_PROGRESS_FORMAT = 2
LLM_RUN = "sft"
_CONFIG = "model_hyperparameters.json"
_METADATA = "training_set_metadata.json"
_WEIGHTS = "model_weights.safetensors"
_PROGRESS = "training_progress.json"
_EPOCH_KEYS = ("epoch", "step", "figures")
START_FROM_WEIGHTS = "Start a new run from its weights with --model_load_path."
# Another batch size is noticed with the data, which `auto` depends on.
_FREE_ON_RESUMING = (
    *("backend", "hyperopt", "generation"),
    *(f"trainer.{key}" for key in ("epochs", "train_steps", "early_stop", "batch_size", "eval_batch_size")),
)


class ModelFolder(TrainingFolder):
    CHECKPOINTS = "training_checkpoints"

    @property
    def llm_weights(self) -> str:
        return self.path("model_weights")

    @property
    def llm_run(self) -> RunFolder:
        return RunFolder(self.path(self.CHECKPOINTS, LLM_RUN))

    @property
    def weights(self) -> str:
        return self.path(_WEIGHTS)

    @classmethod
    def find(cls, path: str) -> "ModelFolder":
        """`path` is a model's folder, or the run folder around it."""
        for place in (storage.absolute(path), storage.lasting(path)):
            for folder in (cls(place), cls(storage.join(place, "model"))):
                if folder.has_config():
                    return folder
        raise UserError(f"{path} is no model's folder: it has no {_CONFIG}.")

    def encoder(self, number: int) -> str:
        """The folder with the config and the tokenizer of that input's pretrained encoder."""
        return self.path("encoders", str(number))

    def llm_without_adapter(self, config: Any) -> str:
        """The name or folder of the llm's weights, without those of an adapter."""
        fully_tuned = config.trainer.type == "finetune" and not config.adapter
        return self.llm_weights if fully_tuned else config.base_model

    def has_config(self) -> bool:
        return storage.exists(self.path(_CONFIG))

    def has_weights(self) -> bool:
        return storage.exists(self.weights) or storage.exists(self.llm_weights)

    def has_checkpoint(self) -> bool:
        return bool(self.checkpoints().newest() or self.llm_run.checkpoints().newest())

    def write_config(self, config: Config, metadata: Metadata, seed: int) -> None:
        storage.write_json(self.path(_METADATA), metadata, indent=2)
        # `oversamples` says that this release honours `oversample_minority`.
        own = {"rayapp": {"format": FORMAT, "random_seed": seed, "oversamples": True}}
        storage.write_json(self.path(_CONFIG), config.plain() | own, indent=2)
        storage.add_to_manifest(self.uri, _METADATA, _CONFIG)

    def write_weights(self, content: bytes) -> None:
        storage.write_bytes(self.weights, content)
        storage.add_to_manifest(self.uri, _WEIGHTS)

    def read_weights(self) -> bytes:
        storage.check_folder(self.uri)
        return storage.read_bytes(self.weights)

    def stored_config(self) -> dict[str, Any]:
        """The config as it was trained."""
        content = self._content()
        if not content.pop("rayapp").get("oversamples"):  # Earlier releases stored this key, and ignored it.
            content["preprocessing"].pop("oversample_minority", None)
        return content

    def config(self) -> Config:
        """The config for running the model, with pretrained encoders read from this folder."""
        content = self.stored_config()
        for number, feature in enumerate(content["input_features"]):
            if "pretrained_model_name_or_path" in feature["encoder"]:
                feature["encoder"]["pretrained_model_name_or_path"] = self.encoder(number)
        return read_config(content)

    def config_to_resume(self, config: Config, warn: Callable[[str], None]) -> Config:
        """Refuse a config that would train another model. A run that began without oversampling stays so."""
        stored = read_config(self.stored_config())
        if config.preprocessing.oversample_minority and not stored.preprocessing.oversample_minority:
            warn("preprocessing.oversample_minority has no effect, since this run began without it.")
            preprocessing = config.preprocessing.model_copy(update={"oversample_minority": None})
            config = config.model_copy(update={"preprocessing": preprocessing})
        changes = differences(stored, config)
        for key, before, after in changes if self.progress() else ():
            if not key.startswith(_FREE_ON_RESUMING):
                change = f"{key} from {before!r:.80} to {after!r:.80}"
                raise UserError(f"A resumed run cannot change {change}. {START_FROM_WEIGHTS}")
        return config

    def seed(self) -> int:
        return self._content()["rayapp"]["random_seed"]

    def metadata(self) -> Metadata:
        config, metadata = self.stored_config(), storage.read_json(self.path(_METADATA))
        require_compatible_metadata(read_config(config), metadata, self.path(_METADATA))
        return metadata

    def write_epochs(self, batches_digest: str, epochs: Sequence[EpochDone]) -> None:
        rows = [dict(zip(_EPOCH_KEYS, astuple(one), strict=True)) for one in epochs]
        content = {"format": _PROGRESS_FORMAT, "batches": batches_digest, "rounds": rows}
        storage.write_checked_json(self.path(_PROGRESS), content)

    def read_epochs(self) -> list[EpochDone]:
        rows = (self.progress() or {}).get("rounds", ())
        return [EpochDone(*(row[key] for key in _EPOCH_KEYS)) for row in rows]

    def progress(self) -> dict[str, Any] | None:
        if not storage.exists(uri := self.path(_PROGRESS)):
            return None
        return storage.read_checked_json(uri, _PROGRESS_FORMAT, "Restore it, or train afresh.")

    def remove_progress(self) -> None:
        storage.remove(self.path(_PROGRESS))
        storage.remove_folder(self.checkpoints().folder)

    def remove_model(self) -> None:
        for file in (storage.MANIFEST, _CONFIG, _METADATA, _WEIGHTS):
            storage.remove(self.path(file))
        for folder in (self.llm_weights, self.path("encoders")):
            storage.remove_folder(folder)

    def _content(self) -> dict[str, Any]:
        content = storage.read_json(storage.join(noting_edits(self.uri), _CONFIG))
        if not (isinstance(content, dict) and isinstance(content.get("rayapp"), dict)):
            raise UserError(
                f"{self.uri} was not trained by rayapp, and Ludwig's own weights are not supported. "
                f"Train it again, with its {_CONFIG} as the config."
            )
        storage.require_format(content["rayapp"]["format"], FORMAT, self.path(_CONFIG))
        return content
