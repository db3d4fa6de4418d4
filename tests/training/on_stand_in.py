"""`python on_stand_in.py FOLDER` runs every verb on the CPU and on the stand-in device, and prints the results."""

import functools
import json
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import torch

import rayapp
from rayapp.cluster.local import LocalCluster
from rayapp.objectives.sft import Sft
from rayapp.training import hardware
from rayapp.training.optimizer import Optimizer
from tests import stand_in_device
from tests.chats import chat_recipe, make_model, pairs
from tests.helpers import GLM_MOE, MIXTRAL, make_project, metrics
from tests.squads import write_squad
from tests.tables import EVERY_TYPE, numbers_in, stored, trained
from tests.tasks import write_tasks

PRODUCTS = ("mm", "addmm", "linear", "matmul")
DEVICES = set()
"""Those that hold an optimizer's state."""


def cases(folder, model):
    text = make_project(folder)

    def train(recipe, overrides):
        run = rayapp.train(recipe, {"train.steps": 3, "train.eval_rows": 4} | overrides, local=True)
        return [loss for (loss,) in metrics(run.folder, "loss")] + [run.validation_loss]

    def pretrain(name, **overrides):
        return lambda: train(text, {"name": name} | overrides)

    def tune(name, objective, overrides=None):
        recipe = chat_recipe(folder, model, pairs(20), objective)
        return lambda: train(recipe, {"name": name, "data.split": "80,20"} | (overrides or {}))

    def resume(name="resumed", **more):
        longer = more | {"name": name, "train.warmup_steps": 0, "train.final_learning_rate_fraction": 1}
        return train(text, longer) + train(text, longer | {"train.steps": 5})

    def table():
        run = trained(folder, EVERY_TYPE | {"trainer": {"epochs": 1, "batch_size": 64}})
        return list(numbers_in(stored(run, "test_statistics")).values())

    def squad():
        sampled = {"max_new_tokens": 4, "do_sample": True, "top_p": 0.9, "precision": "float32"}
        (result,) = rayapp.eval_squad(model, write_squad(folder / "squad.json"), local=True, **sampled)
        return list(result.predictions.values())

    def tasks():
        options = {"data": write_tasks(folder / "tasks"), "items": 2, "precision": "float32"}
        return rayapp.eval_tasks(model, "arc_easy", local=True, **options)[0].predictions["arc_easy/1"]

    int8 = functools.cache(lambda: rayapp.quantize(model, folder / "int8", local=True).folder)
    judged = {"train.grpo.beta": 0.1, "train.grpo.rewards.judge": {"model": f"{folder}/runs/reward"}}
    judged |= {"train.grpo.mini_batches": 2, "train.grpo.ratio": "sequence"}
    taught = {
        "teacher": f"{folder}/runs/sft",
        "cross_entropy_weight": 1,
        "on_policy": 0.5,
        "max_new_tokens": 3,
    }
    return {
        "pretrain": pretrain("plain", **{"train.z_loss": 0.01, "train.samples": ["a", "the cat"]}),
        "documents": pretrain(
            "apart", **{"data.isolate_documents": True, "train.activation_checkpointing": True}
        ),
        "mask": pretrain("mask", **{"data.reset_attention_mask": True, "model.attention": "sdpa"}),
        "loss": pretrain(
            "loss", **{"model.architecture": MIXTRAL, "train.activation_checkpointing": "selective"}
        ),
        "bias": pretrain("bias", **{"model.architecture": GLM_MOE}),
        "resume": resume,
        **{
            f"offload-{name}": functools.partial(
                resume, name, **{"cluster.offload": True, "train.optimizer": name}
            )
            for name in ("muon", "adamw8bit")
        },
        "qlora": tune("qlora", "sft", {"model.lora": True, "model.quantization": "nf4"}),
        **{objective: tune(objective, objective) for objective in ("sft", "dpo", "kto", "reward")},
        "lora": tune("lora", "dpo", {"model.lora": True}),
        "grpo": tune("grpo", "grpo", judged),
        "distill": tune("distill", "distill", {"train.distill": taught}),
        "perplexity": lambda: [rayapp.eval_perplexity(model, folder / "b.txt", local=True)[0].scores["loss"]],
        "squad": squad,
        "tasks": tasks,
        "generate": lambda: [rayapp.generate(model, "the cat", max_new_tokens=4, temperature=0)],
        "int8": lambda: [rayapp.generate(int8(), "the cat", max_new_tokens=4, temperature=0, chat=False)],
        "table": table,
    }


def results(folder, model):
    folder.mkdir()
    found = {}
    for name, case in cases(folder, model).items():
        stand_in_device.CALLS.clear()
        DEVICES.clear()
        try:
            values = case()
        except Exception:
            values = traceback.format_exc()
        found[name] = {"values": values, "products": sum(stand_in_device.CALLS[one] for one in PRODUCTS)}
        found[name]["state"] = sorted(DEVICES)
    return found


def use_stand_in():
    device = torch.device(stand_in_device.NAME, 0)
    LocalCluster.devices = lambda self: [str(device)]
    hardware.claim = lambda *_, **__: device
    state = Optimizer.state

    def noting_devices(self, blank=False):
        found = state(self, blank)
        DEVICES.update(one.device.type for one in found.values() if one.ndim)
        return found

    Optimizer.state = noting_devices
    torch.cuda.mem_get_info = lambda _: (1 << 40, 1 << 40)


def with_a_stray_tensor(folder, model):
    forward = Sft.forward
    Sft.forward = lambda self, part: (forward(self, part)[None] + torch.zeros(1)).sum()
    folder.mkdir()
    try:
        return cases(folder, model)["sft"]()
    except RuntimeError as error:
        return str(error)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    stand_in_device.install()  # Autograd counts the devices at its first backward pass.
    with redirect_stdout(sys.stderr):
        model = make_model(root / "model")
        on_cpu = results(root / "cpu", model)
        use_stand_in()
        answer = {"cpu": on_cpu, "device": results(root / "device", model)}
        answer["stray"] = with_a_stray_tensor(root / "stray", model)
    print(json.dumps(answer))
