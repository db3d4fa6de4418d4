"""Whole runs beside TRL's trainers: each step's loss and gradients, on the same weights and examples."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rayapp
from rayapp.objectives.distill import Distill
from rayapp.objectives.dpo import dpo
from rayapp.objectives.grpo import Grpo
from rayapp.objectives.orpo import orpo
from rayapp.recipe.objective_settings import Dpo, Orpo
from rayapp.training.optimizer import Optimizer
from tests.chats import END, SIMPLE, START, chat_recipe, make_model, pairs, rows_of
from tests.helpers import LLAMA, ROOT, metrics

# After the first step the policy differs from the reference, and KTO's baseline from zero.
STEPS, RATE = 3, 3e-3
AS_TRL = {
    "train.steps": STEPS,
    "train.learning_rate": RATE,
    "train.warmup_steps": 0,
    "train.final_learning_rate_fraction": 1,
    "train.weight_decay": 0,
    "train.betas": [0.9, 0.999],
    "train.max_grad_norm": None,
    "train.micro_batch_size": 1,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("oracle"), template=SIMPLE, eos=END)


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def ours(monkeypatch):
    """Trains, and gives each update's weights and gradients, and its step's metrics."""

    def train(recipe, overrides):
        taken, step = [], Optimizer.step

        def record(self, rate):
            named = {name.removeprefix("model."): weight for weight, name in self._names.items()}
            taken.append(
                [
                    {name: pick(one).clone() for name, one in named.items()}
                    for pick in (torch.detach, lambda w: w.grad)
                ]
            )
            step(self, rate)

        monkeypatch.setattr(Optimizer, "step", record)
        run = rayapp.train(recipe, AS_TRL | overrides, local=True)
        lines = [line for line in metrics(run.folder) for _ in range(len(taken) // STEPS)]
        return [(*tensors, line) for tensors, line in zip(taken, lines, strict=True)]

    return train


def assert_trl_agrees(kind, steps, folder, model, rows, size, config=None, **options):
    """Before each step TRL is given our weights, so that Adam cannot magnify rounding."""
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback

    gradients = []

    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            model.load_state_dict(steps[state.global_step][0])

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.append({name: weight.grad.clone() for name, weight in model.named_parameters()})

    home = importlib.import_module("trl.experimental.cpo") if kind == "CPO" else trl
    arguments = getattr(home, f"{kind}Config")(
        str(folder / "trl"),
        max_steps=len(steps),
        per_device_train_batch_size=size,
        max_grad_norm=0,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **({} if kind in ("GRPO", "Distillation") else {"max_length": None}) | (config or {}),
    )
    trainer = getattr(home, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model),
        callbacks=[Watch()],
        **options,
    )
    trainer.train()
    logs, updates = trainer.state.log_history[: len(steps)], len(steps) // STEPS
    losses = np.reshape([log["loss"] for log in logs], (STEPS, updates)).mean(1).repeat(updates)
    for (_, expected, line), theirs, loss in zip(steps, gradients, losses, strict=True):
        torch.testing.assert_close(expected, theirs, atol=1e-5, rtol=0)
        assert line["loss"] == pytest.approx(loss, abs=1e-5)
    assert max(gradient.abs().max() for each in gradients[-updates:] for gradient in each.values()) > 1e-3
    return logs


def as_strings(record):
    prompt = f"{START}user\n{record['prompt'][0]['content']}{END}{START}assistant\n"
    return {"prompt": prompt} | {side: record[side][0]["content"] + END for side in ("chosen", "rejected")}


def test_sft(tmp_path, model, ours):
    recipe = chat_recipe(tmp_path, model, pairs(9))
    rows = [
        {"input_ids": row.input_ids, "labels": np.where(row.trained, row.input_ids, -100).tolist()}
        for row in rows_of(recipe)
    ]
    packed = len(rayapp.peek(recipe, {"train.batch_size": 9}, local=True).rows)
    assert 1 < packed < 5
    assert_trl_agrees("SFT", ours(recipe, {"train.batch_size": packed}), tmp_path, model, rows, 9)


def test_dpo(tmp_path, model, ours):
    steps = ours(
        chat_recipe(tmp_path, model, pairs(6), "dpo"), {"train.batch_size": 6, "train.dpo.beta": 0.2}
    )
    logs = assert_trl_agrees("DPO", steps, tmp_path, model, list(map(as_strings, pairs(6))), 6, {"beta": 0.2})
    assert steps[-1][2]["margin"] == pytest.approx(logs[-1]["rewards/margins"], abs=1e-5)
    assert steps[-1][2]["accuracy"] == pytest.approx(logs[-1]["rewards/accuracies"])


def test_ipo(tmp_path, model, ours):
    settings = {"train.batch_size": 6, "train.dpo": {"loss": "ipo", "beta": 0.5}}
    steps, rows = (
        ours(chat_recipe(tmp_path, model, pairs(6), "dpo"), settings),
        list(map(as_strings, pairs(6))),
    )
    assert_trl_agrees("DPO", steps, tmp_path, model, rows, 6, {"beta": 0.5, "loss_type": ["ipo"]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "key"), [("simpo", "simpo"), ("my_losses:simpo", "objective_settings")])
def test_simpo(tmp_path, model, ours, monkeypatch, name, key):
    monkeypatch.syspath_prepend(ROOT / "jobs")
    settings = {"train.batch_size": 6, f"train.{key}": {"beta": 1.5, "gamma": 0.7}}
    steps, rows = (
        ours(chat_recipe(tmp_path, model, pairs(6), name), settings),
        list(map(as_strings, pairs(6))),
    )
    config = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 1.5, "simpo_gamma": 0.7, "max_length": 96}
    logs = assert_trl_agrees("CPO", steps, tmp_path, model, rows, 6, config)
    assert steps[-1][2]["margin"] == pytest.approx(logs[-1]["rewards/margins"], abs=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_orpo_and_label_smoothing():
    """TRL's ORPO also trains on the prompt, and its smoothed sigmoid loss is in CPO. So their functions are compared."""
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    sums = -torch.rand(4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 9
    given = rayapp.Pairs(sums[0], sums[1], torch.arange(1.0, 6), torch.arange(3.0, 8), sums[2], sums[3])
    trainer = SimpleNamespace(
        beta=0.3,
        accelerator=SimpleNamespace(device="cpu"),
        alpha=0.0,
        label_smoothing=0.2,
        loss_type="sigmoid",
    )
    means = given.chosen / given.chosen_length, given.rejected / given.rejected_length
    theirs = -means[0] - ORPOTrainer.odds_ratio_loss(trainer, *means)[0]
    torch.testing.assert_close(orpo(given, Orpo(beta=0.3))[0], theirs, atol=1e-6, rtol=0)
    assert orpo(given._replace(chosen=0 * sums[0]), Orpo())[0].isfinite().all()
    theirs = CPOTrainer.cpo_loss(trainer, sums[0] - sums[2], sums[1] - sums[3])[0]
    torch.testing.assert_close(dpo(given, Dpo(beta=0.3, label_smoothing=0.2))[0], theirs)


@pytest.mark.parametrize("labels", [(True, False), (True, True)])
def test_kto(tmp_path, model, ours, labels):
    labelled = list(zip(pairs(2), ("chosen", "rejected"), labels, strict=True))
    records = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": label} for pair, side, label in labelled
    ]
    rows = [
        {"prompt": as_strings(pair)["prompt"], "completion": as_strings(pair)[side], "label": label}
        for pair, side, label in labelled
    ]
    weights = {"desirable_weight": 1.5, "undesirable_weight": 0.5}
    steps = ours(chat_recipe(tmp_path, model, records, "kto"), {"train.batch_size": 2, "train.kto": weights})
    assert_trl_agrees("KTO", steps, tmp_path, model, rows, 2, weights)
    assert not all(labels) or steps[-1][2]["kl"] > 0.1


def test_kto_on_eight_rows_in_the_same_order(tmp_path, model, ours, monkeypatch):
    """The baseline depends on which rows are neighbours, so TRL gets each step's rows in our order."""
    from datasets import Dataset

    records = [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": number % 4 > 0}
        for number, pair in enumerate(pairs(8 * STEPS))
    ]
    recipe, eight = chat_recipe(tmp_path, model, records, "kto"), {"train.batch_size": 8}
    peeked = (rayapp.peek(recipe, eight, step=step + 1, local=True).rows for step in range(STEPS))
    order = [int(row.origins[0].rpartition(":")[2]) - 1 for rows in peeked for row in rows]
    texts = list(map(as_strings, pairs(8 * STEPS)))
    rows = [
        {"prompt": texts[n]["prompt"], "completion": texts[n]["chosen"], "label": n % 4 > 0} for n in order
    ]
    monkeypatch.setattr(Dataset, "shuffle", lambda self, *_, **__: self)
    steps = ours(recipe, eight)
    logs = assert_trl_agrees("KTO", steps, tmp_path, model, rows, 8)
    assert steps[-1][2]["kl"] == pytest.approx(logs[-1]["kl"], abs=1e-4) and logs[-1]["kl"] > 0.1


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (0.5, 2), (1, 0.7)])
def test_distill(tmp_path, model, ours, monkeypatch, beta, temperature):
    import trl

    def fixed(prompt):
        rng = np.random.default_rng(list(prompt))
        return [*rng.integers(3, 300, rng.integers(0, 8)).tolist(), 2][:6]

    def generate(self, prompt_ids, *_, **__):
        return list(map(fixed, prompt_ids))

    monkeypatch.setattr(
        Distill, "sample", lambda _, asked, __: [np.array(fixed(one.prompt)) for one in asked]
    )
    monkeypatch.setattr(trl.DistillationTrainer, "_generate_single_turn", generate)
    teacher = make_model(tmp_path / "teacher", LLAMA | {"hidden_size": 48}, SIMPLE, seed=1, eos=END)
    settings = {"beta": beta, "temperature": temperature}
    recipe = chat_recipe(tmp_path, model, pairs(4), "distill")
    own = {"teacher": teacher, "on_policy": 1, **settings}
    steps = ours(recipe, {"data.packing": False, "train.distill": own})
    rows = [{"prompt": as_strings(pair)["prompt"]} for pair in pairs(4)]
    config = settings | {"max_completion_length": 6}
    assert_trl_agrees("Distillation", steps, tmp_path, model, rows, 4, config, teacher_model=teacher)


def test_reward(tmp_path, model, ours):
    records = [pair | {"margin": number / 4} for number, pair in enumerate(pairs(6))]
    recipe = chat_recipe(tmp_path, model, records, "reward")
    rows = [
        {"chosen_ids": row.input_ids[:end], "rejected_ids": row.input_ids[end:], "margin": record["margin"]}
        for row, record in zip(rows_of(recipe), records, strict=True)
        if (end := row.passages[0].tokens)
    ]
    steps = ours(recipe, {"train.batch_size": 6, "train.reward.centering": 0.05})
    assert_trl_agrees("Reward", steps, tmp_path, model, rows, 6, {"center_rewards_coefficient": 0.05})
    assert load_file(tmp_path / "runs/run/model/model.safetensors")["score.weight"].shape == (1, 32)


CLIPPED = {"iterations": 2, "epsilon": 0.1, "epsilon_high": 0.15}
TRL_NAMES = {
    "loss": "loss_type",
    "iterations": "num_iterations",
    "mini_batches": "steps_per_generation",
    "ratio": "importance_sampling_level",
    "mask_truncated": "mask_truncated_completions",
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss": "grpo", "beta": 0.5, "temperature": 0.7},
        {"loss": "dr_grpo", "beta": 0.5, "mask_truncated": True},
        CLIPPED | {"mini_batches": 2, "mask_truncated": True},
        CLIPPED | {"loss": "grpo", "ratio": "sequence", "beta": 0.5, "mask_truncated": True},
    ],
)
def test_grpo(tmp_path, model, ours, monkeypatch, settings):
    import trl

    def fixed(prompt, sample):
        """Of unequal lengths, and some cut off."""
        rng = np.random.default_rng([*prompt, sample])
        return [*rng.integers(3, 300, rng.integers(0, 8)).tolist(), 2][:6]

    def sample(self, batch, step, size, micro_batching):
        return [[np.array(fixed(one.ids, n)) for n in range(size)] for one in batch.sequences]

    def generate(self, prompt_ids, *_, **__):
        return [fixed(prompt, n % 4) for n, prompt in enumerate(prompt_ids)], None, None

    monkeypatch.setattr(Grpo, "sample", sample)
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", generate)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "oracle_rewards.py").write_text(
        "def length(completion, record):\n    return len(completion)\n"
    )
    rewards = {
        "length": {"function": "oracle_rewards:length", "weight": 0.25},
        "letter": {"pattern": "[a-z]"},
    }
    overrides = {f"train.grpo.{key}": value for key, value in (settings | {"rewards": rewards}).items()}
    overrides["train.batch_size"] = 3
    steps = ours(chat_recipe(tmp_path, model, pairs(3), "grpo"), overrides)

    def length(completions, **_):
        return [float(len(text)) for text in completions]

    def letter(completions, **_):
        return [float(any("a" <= character <= "z" for character in text)) for text in completions]

    def dealt(batch):
        """In place of TRL's shuffle before it cuts a rollout into mini-batches."""
        order = np.argsort(np.arange(12) % mini_batches, kind="stable").tolist()
        return {key: one[order] if getattr(one, "ndim", 0) else one for key, one in batch.items()}

    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", dealt)
    config = {TRL_NAMES.get(key, key): value for key, value in settings.items()}
    config |= {"num_generations": 4, "max_completion_length": 6, "reward_weights": [0.25, 1]}
    rows, mini_batches = (
        [{"prompt": as_strings(pair)["prompt"]} for pair in pairs(3)],
        settings.get("mini_batches", 1),
    )
    size, functions = 12 // mini_batches, [length, letter]
    logs = assert_trl_agrees("GRPO", steps, tmp_path, model, rows, size, config, reward_funcs=functions)
    assert steps[0][2]["reward"] == pytest.approx(logs[0]["reward"], abs=1e-5)
    assert "iterations" not in settings or 0 < steps[0][2]["clipped"] < 0.75
