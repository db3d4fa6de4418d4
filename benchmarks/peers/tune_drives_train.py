"""Ray's documented pattern: each Tune trial fits a TorchTrainer, here with no model and no data."""

import sys

import ray
import ray.train
from ray import tune
from ray.train.torch import TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback


def main() -> None:
    folder, (trials, workers, at_once) = sys.argv[1], map(int, sys.argv[2:])

    def trial(config: dict[str, float]) -> None:
        TorchTrainer(
            lambda: ray.train.report({"loss": config["rate"]}),
            scaling_config=ray.train.ScalingConfig(num_workers=workers),
            run_config=ray.train.RunConfig(
                name=tune.get_context().get_trial_id(), storage_path=folder, callbacks=[TuneReportCallback()]
            ),
        ).fit()

    ray.init("local", include_dashboard=False)
    results = tune.Tuner(
        tune.with_resources(trial, {"cpu": 0, "memory": 1e6}),
        param_space={"rate": tune.loguniform(1e-4, 1e-2)},
        tune_config=tune.TuneConfig(num_samples=trials, max_concurrent_trials=at_once),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    if results.num_errors:
        raise SystemExit(f"{results.num_errors} trials failed.")


if __name__ == "__main__":
    main()
