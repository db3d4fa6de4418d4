"""The frozen model that a student learns from. It is a root of its own, so FSDP shards it like a reference."""

from collections.abc import Sequence

from torch import Tensor

from rayapp.data.shards.sequences import TokenSequence
from rayapp.models.state_dict import is_sharded
from rayapp.objectives.divergence import Predictions
from rayapp.objectives.sequences import SequenceObjective


class Teacher(SequenceObjective):
    def predict(self, sequences: Sequence[TokenSequence]) -> Predictions:
        """Its predictions of the trained tokens, sequence after sequence. Under FSDP, all workers call it together."""
        head = self.head
        assert head
        sharded = is_sharded(head.layer.weight)

        def kept(weight: Tensor) -> Tensor:
            """FSDP frees what it has gathered as soon as `infer` returns."""
            return weight.detach().to(self._dtype, copy=sharded)

        def run() -> Predictions:
            layout, layer = self.lay_out(sequences), head.layer
            hidden_NH = self._before_targets(layout.inputs, layout.trained_N)[1].to(self._dtype)
            bias_V = None if layer.bias is None else kept(layer.bias)
            return Predictions(hidden_NH, kept(layer.weight), bias_V, head.transform)

        return self.infer(run)
