"""`rayapp prepare` on 100,000 conversations, from command to exit, beside the tokenizing step of TRL."""

import argparse
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

from benchmarks.measure import report, run, write_recipe
from benchmarks.post_training import MODEL, dolly, first_records


def write_conversations(source: Path, count: int, path: Path) -> None:
    """Of one or two exchanges. Every turn is numbered, so that no text occurs twice."""
    exchanges, rng = list(map(dolly, first_records(source, count))), random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            drawn = rng.sample(exchanges, rng.randint(1, 2))
            turns = [turn for one in drawn for turn in one["prompt"] + one["completion"]]
            messages = [turn | {"content": f"{number}. {turn['content']}"} for turn in turns]
            print(json.dumps({"messages": messages}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="Dolly's JSONL")
    parser.add_argument("--conversations", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    ours, peers = [], []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "conversations.jsonl")
        write_conversations(options.file, options.conversations, file)
        print(f"{file.stat().st_size / 1e6:.0f} MB", flush=True)
        data = {"sources": {"chats": str(file)}}
        recipe = write_recipe(
            Path(folder), model={"pretrained": MODEL}, data=data, train={"objective": "sft"}
        )
        for _ in range(options.repeats):
            ours.append(run("rayapp", "prepare", recipe).seconds)
            shutil.rmtree(Path(folder, "runs"))
            peers.append(run("benchmarks.peers.trl_tokenize", MODEL, file).answer["seconds"])
    print(f"speed {report('TRL, seconds', peers, 1) / report('rayapp, seconds', ours, 1):.1f}x")


if __name__ == "__main__":
    main()
