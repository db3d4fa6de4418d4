"""`rayapp eval tasks` beside lm-evaluation-harness, from command to exit. See docs/performance.md."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measure import report, run

MMLU = ["mmlu_conceptual_physics", "mmlu_high_school_microeconomics"]
USUAL_SHOTS = {
    "hellaswag": 10,
    "arc_easy": 25,
    "piqa": 0,
    "winogrande": 5,
    "lambada_openai": 0,
} | dict.fromkeys(MMLU, 5)


def task_files(folder: Path, shots: dict[str, int]) -> str:
    """One command gives each task its own number of shots through a file that includes lm-eval's."""
    from benchmarks.peers.lm_eval_tasks import stock_file

    for name, count in shots.items():
        (folder / f"{name}.yaml").write_text(
            json.dumps({"include": str(stock_file(name)), "num_fewshot": count})
        )
    return ",".join(str(folder / f"{name}.yaml") for name in shots)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with the six tasks, as `rayapp eval tasks --data` takes it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--shots", action="store_true", help="each task's usual number")
    parser.add_argument("--items", type=int, default=50)
    parser.add_argument("--peer-batch-size", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    shots, data = (
        {name: count * options.shots for name, count in USUAL_SHOTS.items()},
        Path(options.data).resolve(),
    )
    ours, peers = [], []
    with tempfile.TemporaryDirectory() as name:
        arguments = [
            "--tasks",
            task_files(Path(name), shots),
            "--data",
            data,
            "-n",
            options.items,
            "--output",
            name,
        ]
        for _ in range(options.repeats):
            peer = run(
                "benchmarks.peers.lm_eval_tasks",
                options.model,
                data,
                json.dumps(shots),
                options.items,
                options.peer_batch_size,
            )
            peers.append(peer.seconds)
            ours.append(
                run(
                    "rayapp", "eval", "tasks", options.model, *arguments, "--local", "--precision", "float32"
                ).seconds
            )
        answers, scores = (
            json.loads(Path(name, file).read_text()) for file in ("predictions.json", "scores.json")
        )
    speed = report("lm-eval, seconds", peers, 1) / report("rayapp, seconds", ours, 1)
    gaps = [
        abs(a - b)
        for key, theirs in peer.answer["answers"].items()
        for a, b in zip(answers[key], theirs, strict=True)
    ]
    accuracies = [
        scores[task][metric] == theirs[f"{metric},none"]
        for task, theirs in peer.answer["scores"].items()
        for metric in ("acc", "acc_norm")
        if f"{metric},none" in theirs
    ]
    print(
        f"speed {speed:.2f}x; {len(gaps):,} log-likelihoods within {max(gaps):.1e}; {sum(accuracies)} of {len(accuracies)} accuracies equal"
    )


if __name__ == "__main__":
    main()
