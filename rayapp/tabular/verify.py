"""What `verify` checks in a table model's folder."""

from rayapp import storage
from rayapp.pipeline.verify import Checker
from rayapp.runs.exports import check_length
from rayapp.tabular.model_folder import ModelFolder


class TableChecker(Checker):
    def check_model(self, folders: list[str]) -> bool:
        if not (model := next((one for one in map(ModelFolder, folders) if one.has_config()), None)):
            return super().check_model(folders)
        with self._collecting():
            model.metadata()
            model.progress()
        if not storage.exists(model.path(storage.MANIFEST)):
            self.unchecked.add(model.uri)
            with self._collecting():
                if not (storage.exists(model.llm_weights) or "base_model" in model.stored_config()):
                    check_length(model.weights)
        encoders = (model.path("encoders", name) for name in storage.list_names(model.path("encoders")))
        self._each(storage.check_folder, [model.uri, model.llm_weights, *encoders])
        for saved in (model.checkpoints(), model.llm_run.checkpoints()):
            self._checkpoints(saved, finished=False)
        return True
