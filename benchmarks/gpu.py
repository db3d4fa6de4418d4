"""The CUDA path on one device, without Ray: first that it is right, then its speed beside transformers.Trainer."""

import argparse
import io
import shutil
import statistics
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import rayapp
from benchmarks.measure import llama, read_metrics, report, run, write_recipe
from benchmarks.peer_training import run_trainer

WARM_UP_STEPS = 2
# bfloat16 keeps 8 bits, so its curve is only near float32's.
CHECK_STEPS, BFLOAT16_GAP, FLOAT32_GAP = 30, 0.03, 1e-3


class Race(NamedTuple):
    architecture: dict[str, Any]
    length: int
    rows: int
    peer_rows_a_pass: int


GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 50304,
    "activation_function": "gelu_pytorch_tanh",
    **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
}
LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
RACES = {"gpt2": Race(GPT2, 1024, 512, 64), "llama": Race(LLAMA_1B, 2048, 64, 8)}
TOY_RACES = {"toy": Race(llama(32), 32, 4, 2)}


def check(folder: Path, toy: bool) -> None:
    recipe = write_recipe(
        folder,
        tokenizer={"train": {"vocab_size": 512}},
        model={"architecture": llama(32 if toy else 256)},
        data={"sequence_length": 32 if toy else 256, "split": "95,5", "sources": {"docs": "demo:docs"}},
        train={
            "steps": CHECK_STEPS,
            "batch_size": 4 if toy else 32,
            "learning_rate": 1e-3,
            "checkpoint_every": 15,
        },
        cluster={"accelerator": "cpu" if toy else "gpu"},
    )
    exact = ["train.precision=float32", "train.compile=false"]
    fast = ["train.precision=bfloat16", f"train.compile={str(not toy).lower()}"]
    fsdp, adamw = "cluster.parallelism=fsdp", "train.optimizer=adamw"

    def train(name: str, *overrides: str) -> list[dict[str, Any]]:
        with redirect_stdout(io.StringIO()):
            return read_metrics(Path(rayapp.train(recipe, [f"name={name}", *overrides], local=True).folder))

    def resume(name: str, *overrides: str) -> list[dict[str, Any]]:
        shutil.rmtree(next(folder.glob(f"runs/{name}/checkpoints/step-{CHECK_STEPS:08d}-*")))
        (folder / "runs" / name / "summary.json").unlink()
        return train(name, *overrides)

    reference = train("reference", *exact)
    compare(
        "float32 beside the CPU's", train("cpu", *exact, "cluster.accelerator=cpu"), reference, FLOAT32_GAP
    )
    compare("float32, FSDP", train("exact", *exact, fsdp), reference, FLOAT32_GAP)
    compare("float32, resumed without FSDP", resume("exact", *exact), reference, FLOAT32_GAP)
    compare("bfloat16, compiled", train("fast", *fast), reference, BFLOAT16_GAP)
    compare("bfloat16, compiled, resumed under FSDP", resume("fast", *fast, fsdp), reference, BFLOAT16_GAP)
    tuned = [adamw, "model.architecture=null", f"model.pretrained={folder}/runs/exact", "tokenizer=null"]
    compare(
        "bfloat16, compiled, FSDP, AdamW, from the exported model",
        train("tuned", *fast, *tuned, fsdp, "train.activation_checkpointing=true"),
        train("tuned-reference", *exact, *tuned),
        BFLOAT16_GAP,
    )
    packed = "data.isolate_documents=true"
    compare(
        "bfloat16, compiled, documents apart",
        train("apart", *fast, packed),
        train("apart-reference", *exact, packed),
        BFLOAT16_GAP,
    )


def compare(what: str, steps: list[dict[str, Any]], reference: list[dict[str, Any]], allowed: float) -> None:
    if [step["batch_hash"] for step in steps] != [step["batch_hash"] for step in reference]:
        raise SystemExit(f"{what}: other batches")
    gap = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in zip(steps, reference, strict=True))
    print(
        f"{what}: losses {steps[0]['loss']:.2f} to {steps[-1]['loss']:.2f}, largest gap {gap:.1e}", flush=True
    )
    if gap > allowed:
        raise SystemExit(f"That is over {allowed}.")


def race(folder: Path, name: str, settings: Race, toy: bool, steps: int, repeats: int) -> None:
    recipe = write_recipe(
        folder,
        name=name,
        tokenizer={"train": {"vocab_size": 512}},
        model={"architecture": settings.architecture},
        data={"sequence_length": settings.length, "split": "1", "sources": {"docs": "demo:docs"}},
        train={"steps": steps, "batch_size": settings.rows, "optimizer": "adamw", "learning_rate": 3e-4},
        cluster={"accelerator": "cpu" if toy else "gpu"},
    )
    ours: list[list[dict[str, Any]]] = []
    peers = []
    for _ in range(repeats):
        peers.append(run_trainer(recipe, f"train.micro_batch_size={settings.peer_rows_a_pass}").answer)
        # Ended before its last checkpoint, which is not what is measured.
        run("rayapp", "train", recipe, "--local", until=f"step {steps}/{steps}")
        ours.append(read_metrics(folder / "runs" / name)[WARM_UP_STEPS:])
        shutil.rmtree(folder / "runs" / name)
    tokens = settings.rows * settings.length
    speeds = [statistics.harmonic_mean(step["tokens_per_second"] for step in one) for one in ours]
    speed = report(f"{name}: rayapp, tokens/s", speeds, 0)
    peer_speeds = [tokens / statistics.fmean(peer["step_seconds"][WARM_UP_STEPS:]) for peer in peers]
    ratio, last = speed / report(f"{name}: Trainer, tokens/s", peer_speeds, 0), ours[-1][-1]
    share = last.get("peak_flops_share", 0) * speed / last["tokens_per_second"]
    print(
        f"{name}: {ratio:.2f}x"
        + (f", {share:.1%} of peak" if share else "")
        + f"; peak memory {last['peak_memory_bytes'] / 2**30:.1f} and {peers[-1]['peak_bytes'] / 2**30:.1f} GiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny models on the CPU, to test this script")
    parser.add_argument("--only", nargs="+", choices=["check", *RACES, *TOY_RACES])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    races = TOY_RACES if options.toy else RACES
    parts = options.only or ["check", *races]
    with tempfile.TemporaryDirectory() as folder:
        if "check" in parts:
            check(Path(folder), options.toy)
        for name in (name for name in races if name in parts):
            race(Path(folder), name, races[name], options.toy, options.steps, options.repeats)


if __name__ == "__main__":
    main()
