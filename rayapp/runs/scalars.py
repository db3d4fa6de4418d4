"""A step's metrics under the names that TensorBoard, MLflow and Weights & Biases show."""

from rayapp.runs.events import Scored, StepDone, is_reportable


def scalars(done: StepDone | Scored) -> dict[str, float]:
    if isinstance(done, Scored):
        return {f"tasks/{name}": value for name, value in done.scores.items()}
    metrics = {
        "train/loss": done.loss,
        "train/learning_rate": done.learning_rate,
        "train/grad_norm": done.grad_norm,
        "train/tokens_per_second": done.tokens_per_second,
        "train/peak_flops_share": done.peak_flops_share,
        "train/skipped": 1.0 if done.skipped else None,
        "train/workers": done.workers,
        **{f"train/{name}": value for name, value in done.metrics.items()},
        **{f"train_by_source/{name}": loss for name, loss in done.loss_by_source.items()},
        "validation/loss": done.validation_loss,
        **{f"validation/{name}": value for name, value in done.validation_metrics.items()},
        **{
            f"validation_by_source/{name}": loss
            for name, loss in (done.validation_loss_by_source or {}).items()
        },
    }
    return {name: value for name, value in metrics.items() if value is not None and is_reportable(value)}
