"""Predicting rows with a saved table model, on one device."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from rayapp.data.permutation import key_of
from rayapp.tabular.config.schema import Generation, LlmConfig
from rayapp.tabular.data.prompts import prompts_and_targets
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.evaluation.outputs import (
    MetricInputs,
    collect_metric_inputs,
    concat_metric_inputs,
    prediction_columns,
)
from rayapp.tabular.model.decoders import DecoderOutput
from rayapp.tabular.model.network import load_network
from rayapp.tabular.model_folder import ModelFolder


class Predicted(NamedTuple):
    columns: pa.Table
    metric_inputs: dict[str, MetricInputs]
    """Empty without targets."""


class NetworkPredictor:
    def __init__(self, folder: ModelFolder, device: str, batch_size: int) -> None:
        self._network, self._batch_size = load_network(folder).to(device), batch_size
        self._outputs, self._metadata = folder.config().output_features, folder.metadata()

    @torch.no_grad()
    def __call__(self, rows: Rows) -> Predicted:
        batches = list(map(self._network, rows.chunks(self._batch_size)))
        decoded = {name: _concatenated([one[name] for one in batches]) for name in batches[0]}
        columns = {
            f"{feature.name}_{ending}": column
            for feature in self._outputs
            for ending, column in prediction_columns(
                feature, self._metadata[feature.name], decoded[feature.name]
            ).items()
        }
        has_targets = self._outputs[0].name in rows.columns
        metric_inputs = (
            collect_metric_inputs(self._network, self._outputs, self._metadata, rows, decoded)
            if has_targets
            else {}
        )
        return Predicted(pa.table(columns), metric_inputs)


def _concatenated(batches: list[DecoderOutput]) -> DecoderOutput:
    fields: Any = (None if parts[0] is None else torch.cat(parts) for parts in zip(*batches, strict=True))
    return DecoderOutput(*fields)


class LlmPredictor:
    def __init__(
        self, folder: ModelFolder, device: str, batch_size: int, generation: Generation | None
    ) -> None:
        from rayapp.tabular.model.llm import LlmRunner

        config = folder.config()
        assert isinstance(config, LlmConfig)
        self._config, self._name, self._seed = config, config.output_features[0].name, folder.seed()
        self._llm, self._batch_size = LlmRunner(folder, config, device), batch_size
        self._generation = generation or config.generation

    def __call__(self, rows: Rows) -> Predicted:
        parts = list(map(self._predict, rows.chunks(self._batch_size)))
        return Predicted(
            pa.concat_tables(part.columns for part in parts),
            concat_metric_inputs([part.metric_inputs for part in parts]),
        )

    def losses(self, rows: Rows) -> dict[str, MetricInputs]:
        """Score the targets without generating."""
        return {self._name: self._losses(self._llm.tokenize(*prompts_and_targets(self._config, rows)))}

    def _losses(self, sequences: list[Any]) -> MetricInputs:
        each = list(map(self._llm.log_probabilities, sequences))
        return {"loss": np.array([-one.sum() for one in each]), "terms": np.array(list(map(len, each)))}

    def _predict(self, rows: Rows) -> Predicted:
        llm, prompts = self._llm, rows.columns[self._config.input_features[0].name]
        sequences = llm.generate(
            prompts, self._generation, [key_of(self._seed, int(row)) for row in rows.numbers]
        )
        log_probs = list(map(llm.log_probabilities, sequences))
        generated = [
            [token for token in one.ids[one.trained].tolist() if token not in llm.stop_ids]
            for one in sequences
        ]
        columns = {
            "predictions": pa.array(
                [[llm.decode([token]) for token in ids] for ids in generated], pa.list_(pa.string())
            ),
            "probabilities": pa.array(
                [np.exp(log[: len(ids)]) for log, ids in zip(log_probs, generated, strict=True)],
                pa.list_(pa.float32()),
            ),
            "probability": pa.array([log.sum() for log in log_probs], pa.float32()),
            "response": pa.array([llm.decode(ids).strip() for ids in generated], pa.string()),
        }
        table = pa.table({f"{self._name}_{ending}": column for ending, column in columns.items()})
        if self._name not in rows.columns:
            return Predicted(table, {})
        wanted = llm.tokenize(*prompts_and_targets(self._config, rows))
        # The response is tokenized as its target is, so that equal texts are equal tokens.
        given = llm.tokenize(prompts, columns["response"].to_pylist())
        pairs = [
            (one.ids[one.trained], other.ids[other.trained]) for one, other in zip(wanted, given, strict=True)
        ]
        metric_inputs = self._losses(wanted) | {
            "right": np.array([sum(map(np.equal, truth, answer)) for truth, answer in pairs]),
            "length": np.array([len(truth) for truth, _ in pairs]),
        }
        return Predicted(
            table, {self._name: {key: values[rows.scored] for key, values in metric_inputs.items()}}
        )
