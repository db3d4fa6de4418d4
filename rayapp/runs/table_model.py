"""Where each part of a declarative model's `model/` folder lives. See docs/storage.md."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rayapp import storage
from rayapp.data.tables.columns import Metadata
from rayapp.data.tables.metadata import require_fitting
from rayapp.errors import UserError
from rayapp.recipe.tables.config import Config, read_config
from rayapp.runs.checkpoints import Checkpoints
from rayapp.runs.folder import RunFolder

FORMAT = 1
LLM_RUN = "sft"
_CONFIG = "model_hyperparameters.json"
_METADATA = "training_set_metadata.json"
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
        return self.path("model_weights.safetensors")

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
        metadata = storage.read_json(self.path(_METADATA))
        require_fitting(read_config(self.stored_config()), metadata, self.path(_METADATA))
        return metadata

    def record(self, batches: str, rounds: Sequence[Any]) -> None:
        """`batches` is a digest of all that decides them."""
        content = {"format": FORMAT, "batches": batches, "rounds": list(map(asdict, rounds))}
        storage.write_json(self.path(_PROGRESS), content)

    def progress(self) -> dict[str, Any] | None:
        uri = self.path(_PROGRESS)
        return storage.read_json(uri, newest_format=FORMAT) if storage.exists(uri) else None

    def remove_progress(self) -> None:
        storage.remove(self.path(_PROGRESS))
        storage.remove_folder(self.path(_CHECKPOINTS))

    def remove_model(self) -> None:
        for file in (self.path(_CONFIG), self.path(_METADATA), self.weights):
            storage.remove(file)
        for folder in (self.llm_weights, self.path("encoders")):
            storage.remove_folder(folder)

    def _content(self) -> dict[str, Any]:
        content = storage.read_json(self.path(_CONFIG))
        if not (isinstance(content, dict) and isinstance(content.get("rayapp"), dict)):
            raise UserError(
                f"{self.uri} was not trained by rayapp, and Ludwig's own weights are not supported. "
                f"Train it again, with its {_CONFIG} as the config and combiner.type set to concat."
            )
        storage.require_format(content["rayapp"]["format"], FORMAT, self.path(_CONFIG))
        return content
