import math
from statistics import fmean, stdev

import pytest

from rayapp import UserError
from rayapp.tabular.config.hyperopt import Hyperopt
from rayapp.tabular.sweep.space import draw_trials, with_values
from tests.tables import SIMPLE, config_of, statistics, stored, trained


def grid(*values):
    return {"space": "grid_search", "values": list(values)}


def searched(folder, parameters, config=SIMPLE, **keys):
    run = trained(
        folder, config | {"hyperopt": {"parameters": parameters, **keys}}, verb="hyperopt", name="search"
    )
    return stored(run, "hyperopt_statistics")


def test_a_trial_is_the_run_that_its_values_give(tmp_path):
    parameters = {
        "trainer.learning_rate": grid(1e-4, 0.05),
        "note.encoder.embedding_size": grid(4, 9),
        "note.preprocessing.most_common": grid(7),
    }
    found = searched(tmp_path, parameters)
    results = found["hyperopt_results"]
    assert (
        found["hyperopt_config"]["executor"]["num_samples"] == 1
        and found["hyperopt_config"]["goal"] == "minimize"
    )
    scores = [one["metric_score"] for one in results]
    assert len(set(scores)) == 4 and scores == sorted(scores)
    assert [one["parameters"]["trainer.learning_rate"] for one in results] == [0.05, 0.05, 1e-4, 1e-4]

    best = results[0]
    encoder = {"embedding_size": best["parameters"]["note.encoder.embedding_size"]}
    note = {"name": "note", "type": "sequence", "encoder": encoder, "preprocessing": {"most_common": 7}}
    alone = trained(
        tmp_path,
        config_of(["x:number", note], ["label:category"], trainer={"learning_rate": 0.05}),
        "-es",
        "validation",
    )
    assert (best["training_stats"], best["eval_stats"]) == statistics(alone)


def test_the_score_is_the_best_epochs_and_a_failed_trial_is_told(tmp_path, capsys):
    config = config_of(
        ["words:sequence"],
        ["price:number"],
        combiner={"num_fc_layers": 2},
        trainer={"epochs": 12, "early_stop": -1},
    )
    found = searched(
        tmp_path,
        {"trainer.learning_rate": grid(0.03, 1e20, 0.1)},
        config,
        goal="maximize",
        output_feature="price",
        metric="r2",
    )
    first, second = found["hyperopt_results"]
    curve = first["training_stats"]["validation"]["price"]["r2"]
    assert first["metric_score"] == max(curve) > max(curve[-1], second["metric_score"])
    assert "trial-002, with trainer.learning_rate=1e+20, failed" in capsys.readouterr().err


def test_hyperband_stops_poor_trials_and_still_scores_them(tmp_path):
    config = SIMPLE | {"trainer": {"epochs": 8, "early_stop": -1}}
    scheduler = {"type": "async_hyperband", "grace_period": 2, "reduction_factor": 2, "max_t": 6}
    found = searched(
        tmp_path, {"trainer.learning_rate": grid(0.01, 1e-5)}, config, executor={"scheduler": scheduler}
    )
    assert [
        len(one["training_stats"]["validation"]["label"]["loss"]) for one in found["hyperopt_results"]
    ] == [6, 2]
    assert all(one["eval_stats"]["label"]["confusion_matrix"] for one in found["hyperopt_results"])


def test_a_search_never_replaces_the_model_that_it_starts_from(tmp_path):
    config = SIMPLE | {"hyperopt": {"parameters": {"trainer.epochs": grid(1)}}}
    (model,) = trained(tmp_path, config, verb="hyperopt").glob("*/model")
    with pytest.raises(UserError, match="whose trials this search replaces"):
        trained(tmp_path, config, "-mlp", model, verb="hyperopt")
    assert (model / "model_weights.safetensors").exists()


def test_a_spent_time_budget_begins_no_trial(tmp_path, capsys):
    config = SIMPLE | {"trainer": {"epochs": 10**6, "early_stop": -1, "batch_size": 128}}
    found = searched(
        tmp_path, {"trainer.learning_rate": grid(0.01, 0.02)}, config, executor={"time_budget_s": 1e-6}
    )
    assert len(found["hyperopt_results"]) == 1 and "1 of 2 trials" in capsys.readouterr().err


def draws(seed=0, **space):
    settings = Hyperopt(parameters={"a": space}, executor={"num_samples": 2000})
    return [one["a"] for one in draw_trials(settings, seed)]


def test_each_space_draws_from_its_distribution():
    assert set(draws(space="randint", lower=1, upper=4)) == {1, 2, 3}
    assert set(draws(space="qrandint", lower=10, upper=40, q=10)) == {10, 20, 30}
    assert set(draws(space="quniform", lower=0.1, upper=0.3, q=0.1)) == {0.1, 0.2, 0.3}
    assert set(draws(space="choice", categories=["a", None])) == {"a", None}
    assert fmean(draws(space="uniform", lower=2, upper=4)) == pytest.approx(3, abs=0.05)
    assert fmean(map(math.log10, draws(space="loguniform", lower=1e-5, upper=0.1))) == pytest.approx(
        -3, abs=0.1
    )
    whole = draws(space="lograndint", lower=1, upper=100)
    assert all(type(one) is int and one < 100 for one in whole) and fmean(
        one < 10 for one in whole
    ) == pytest.approx(0.5, abs=0.05)
    assert {one % 8 for one in draws(space="qlograndint", lower=8, upper=256, q=8)} == {0}
    normal = draws(space="randn", mean=5, sd=2)
    assert (fmean(normal), stdev(normal)) == pytest.approx((5, 2), abs=0.15)
    assert draws(1, space="randn") == draws(1, space="randn") != draws(2, space="randn")


def test_every_sample_runs_the_whole_grid():
    settings = Hyperopt(
        parameters={"a": grid(1, 2), "b": {"space": "uniform", "lower": 0, "upper": 1}},
        executor={"num_samples": 3},
    )
    trials = draw_trials(settings, 0)
    assert [one["a"] for one in trials] == [1, 2] * 3 and len({one["b"] for one in trials}) == 6


def test_a_path_may_begin_with_a_feature_whose_name_has_dots_or_is_a_sections():
    content = config_of(["a.b:text", "prompt:text"], ["y:binary"])
    changed = with_values(
        content, {"a.b.encoder.type": "rnn", "prompt.encoder.dropout": 0.1, "combiner.dropout": 0.2}
    )
    assert [one["encoder"] for one in changed["input_features"]] == [{"type": "rnn"}, {"dropout": 0.1}]
    assert changed["combiner"] == {"dropout": 0.2} and "combiner" not in content


@pytest.mark.parametrize(
    ("parameters", "keys", "message"),
    [
        ({"trainr.epochs": grid(1)}, {}, "Did you mean 'trainer'"),
        ({"trainer.epochs": grid(1, -1)}, {}, "With trainer.epochs=-1: trainer: epochs"),
        ({"trainer.epochs": {"space": "beta"}}, {}, "'beta' is not supported"),
        ({"trainer.epochs": {"space": "randint", "lower": 3}}, {}, "'upper'"),
        ({"trainer.epochs": grid(1)}, {"search_alg": {"type": "bohb"}}, "'bohb' is not supported"),
        ({"trainer.epochs": grid(1)}, {"metric": "accuracy"}, "Choose from loss"),
        (
            {"trainer.epochs": grid(*range(1, 200)), "trainer.batch_size": grid(*range(1, 200))},
            {},
            "over 10,000 trials",
        ),
    ],
)
def test_a_faulty_search_is_refused_before_any_trial(tmp_path, parameters, keys, message):
    with pytest.raises(UserError, match=message):
        searched(tmp_path, parameters, **keys)
    assert not (tmp_path / "search").exists()
