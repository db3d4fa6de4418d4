"""The loader of an MLflow export. Stored exports name this module and its `_load_pyfunc`."""

from typing import Any

import pandas as pd

from rayapp.cluster import Devices
from rayapp.tabular.data.preparation import table_to_predict
from rayapp.tabular.data.sheet import sheet_of
from rayapp.tabular.evaluation.predicting import Request, start
from rayapp.tabular.model_folder import ModelFolder


class TableModel:
    def __init__(self, path: str) -> None:
        folder = ModelFolder.find(path)
        self._config, self._metadata = folder.config(), folder.metadata()
        self._answer = start(Request(folder), Devices(("cpu",), None))

    def predict(self, rows: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        frame = pd.DataFrame(rows)
        if frame.empty:
            return pd.DataFrame(index=frame.index)
        cells = frame.astype(object).where(frame.notna(), None)
        columns = {str(name): column.tolist() for name, column in cells.items()}
        sheet = sheet_of("The DataFrame", columns, len(frame))
        table = table_to_predict(sheet, self._config, self._metadata, False, "full", 0)
        _, answered = self._answer((0, table))
        return answered.columns.to_pandas().set_index(frame.index)


_load_pyfunc = TableModel
