"""Where each part of a declarative model's `model/` folder lives. See docs/storage.md."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rayapp import storage
from rayapp.errors import UserError
from rayapp.runs.checkpoints import Checkpoints
from rayapp.runs.folder import RunFolder, noting_edits
from rayapp.tabular.config.schema import Config, read_config
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.metadata import require_fitting

FORMAT = 1
_PROGRESS_FORMAT = 2
LLM_RUN = "sft"
_CONFIG = "model_hyperparameters.json"
_METADATA = "training_set_metadata.json"
_WEIGHTS = "model_weights.safetensors"
_PROGRESS = "training_progress.json"
_CHECKPOINTS = "training_checkpoints"


@dataclass(frozen=True)
class ModelFolder:
    uri: str

    @classmethod
    def find(cls, path: str) -> "ModelFolder":
        """The folder itself, or the run folder around it."""
        for place in (storage.absolute(path), storage.lasting(path)):
            for folder in (cls(place), cls(storage.join(place, "model"))):
                if folder.is_described():
                    return folder
        raise UserError(f"{path} is no model's folder: it has no {_CONFIG}.")

    def path(self, *names: str) -> str:
        return storage.join(self.uri, *names)

    @property
    def weights(self) -> str:
        return self.path(_WEIGHTS)

    @property
    def llm_weights(self) -> str:
        return self.path("model_weights")

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path(_CHECKPOINTS), keep=1)

    @property
    def llm_run(self) -> RunFolder:
        return RunFolder(self.path(_CHECKPOINTS, LLM_RUN))

    def encoder(self, number: int) -> str:
        """The config and the tokenizer of that input's pretrained encoder."""
        return self.path("encoders", str(number))

    def whole_llm(self, config: Any) -> str:
        """The model that any adapter is laid over."""
        return (
            self.llm_weights
            if config.trainer.type == "finetune" and not config.adapter
            else config.base_model
        )

    def is_described(self) -> bool:
        return storage.exists(self.path(_CONFIG))

    def has_weights(self) -> bool:
        return storage.exists(self.weights) or storage.exists(self.llm_weights)

    def has_checkpoint(self) -> bool:
        return bool(self.checkpoints.newest() or self.llm_run.checkpoints().newest())

    def describe(self, config: Config, metadata: Metadata, seed: int) -> None:
        storage.write_json(self.path(_METADATA), metadata, indent=2)
        own = {"rayapp": {"format": FORMAT, "random_seed": seed}}
        storage.write_json(self.path(_CONFIG), config.plain() | own, indent=2)
        storage.add_to_manifest(self.uri, _METADATA, _CONFIG)

    def write_weights(self, content: bytes) -> None:
        storage.write_bytes(self.weights, content)
        storage.add_to_manifest(self.uri, _WEIGHTS)

    def read_weights(self) -> bytes:
        storage.check_folder(self.uri)
        return storage.read_bytes(self.weights)

    def stored_config(self) -> dict[str, Any]:
        """As it was trained."""
        return {key: value for key, value in self._content().items() if key != "rayapp"}

    def config(self) -> Config:
        """For running it: pretrained encoders are read from this folder."""
        content = self.stored_config()
        for number, feature in enumerate(content["input_features"]):
            if "pretrained_model_name_or_path" in feature["encoder"]:
                feature["encoder"]["pretrained_model_name_or_path"] = self.encoder(number)
        return read_config(content)

    def seed(self) -> int:
        return self._content()["rayapp"]["random_seed"]

    def metadata(self) -> Metadata:
        config, metadata = self.stored_config(), storage.read_json(self.path(_METADATA))
        require_fitting(read_config(config), metadata, self.path(_METADATA))
        return metadata

    def record(self, batches: str, rounds: Sequence[Any]) -> None:
        """`batches` is a digest of all that decides them."""
        content = {"format": _PROGRESS_FORMAT, "batches": batches, "rounds": list(map(asdict, rounds))}
        storage.write_checked_json(self.path(_PROGRESS), content)

    def progress(self) -> dict[str, Any] | None:
        uri = self.path(_PROGRESS)
        return (
            storage.read_checked_json(uri, _PROGRESS_FORMAT, "Restore it, or train afresh.")
            if storage.exists(uri)
            else None
        )

    def remove_progress(self) -> None:
        storage.remove(self.path(_PROGRESS))
        storage.remove_folder(self.path(_CHECKPOINTS))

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
                f"Train it again, with its {_CONFIG} as the config and combiner.type set to concat."
            )
        storage.require_format(content["rayapp"]["format"], FORMAT, self.path(_CONFIG))
        return content
