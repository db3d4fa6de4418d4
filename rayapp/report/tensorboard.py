"""TensorBoard event files in the run folder."""

import shutil
import tempfile

from tensorboardX import SummaryWriter

from rayapp import storage
from rayapp.training.events import StepDone


class TensorBoard:
    def __init__(self, uri: str, taken: int) -> None:
        self._uri = uri
        self._folder = uri if storage.is_local(uri) else tempfile.mkdtemp(prefix="rayapp-")
        # Steps that an interrupted attempt logged after its last checkpoint are hidden.
        self._writer = SummaryWriter(self._folder, purge_step=taken + 1, flush_secs=10)

    def add(self, done: StepDone) -> None:
        scalars = {
            "train/loss": done.loss,
            "train/learning_rate": done.learning_rate,
            "train/grad_norm": done.grad_norm,
            "train/tokens_per_second": done.tokens_per_second,
            "validation/loss": done.validation_loss,
            **{
                f"validation_by_source/{name}": loss
                for name, loss in (done.validation_loss_by_source or {}).items()
            },
        }
        for tag, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(tag, value, done.step)

    def flush(self) -> None:
        self._writer.flush()
        self._upload()

    def close(self) -> None:
        self._writer.close()
        self._upload()
        if self._folder != self._uri:
            shutil.rmtree(self._folder)

    def _upload(self) -> None:
        if self._folder != self._uri:
            storage.upload_folder(self._folder, self._uri)
