"""Sampled tokens a second beside transformers' `generate`, sorted by length, and its `generate_batch`."""

import argparse
import json
import random
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from benchmarks.measure import report
from rayapp.generation.generator import Generator
from rayapp.generation.request import Request, Sampling
from rayapp.training.hardware import claim


def read_prompts(options: argparse.Namespace) -> list[list[int]]:
    """A random sample of a file in Dolly's shape, where some instructions come with a passage."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    with open(options.file, encoding="utf-8") as file:
        texts = [f"{one['context']}\n\n{one['instruction']}".strip() for one in map(json.loads, file)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    return random.Random(0).sample(
        [one for one in prompts if len(one) <= options.max_prompt], options.prompts
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub name, of a model that chats")
    parser.add_argument("file", help="JSON lines with an instruction and a context")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--max-prompt", type=int, default=256, help="in tokens")
    parser.add_argument("-n", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument(
        "--sides",
        nargs="+",
        default=["rayapp:64", "generate:32", "generate:64", "generate_batch:32", "generate_batch:64"],
        help="each with the rows that it runs at once",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    device = claim(options.device, None, None, sharded=False)  # All get the allocator of rayapp's workers.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    prompts, n, stop = read_prompts(options), options.n, model.generation_config.eos_token_id
    config = GenerationConfig(
        max_new_tokens=options.max_new_tokens,
        do_sample=True,
        temperature=options.temperature,
        top_k=0,
        num_return_sequences=n,
        eos_token_id=stop,
        pad_token_id=stop,
    )

    # Each side returns its completions' lengths.
    def rayapp(rows: int) -> list[int]:
        seeds = torch.randint(1 << 62, (len(prompts),)).tolist()
        requests = [
            Request(np.array(ids), options.max_new_tokens, seed, n)
            for ids, seed in zip(prompts, seeds, strict=True)
        ]
        sampling = Sampling((stop,), temperature=options.temperature)
        with torch.inference_mode():
            return list(map(len, Generator(model).generate(requests, sampling, rows // n)))

    def generate(rows: int) -> list[int]:
        ordered, lengths = sorted(prompts, key=len), []
        for start in range(0, len(ordered), rows // n):
            batch = ordered[start : start + rows // n]
            width = len(batch[-1])
            ids = torch.tensor([[-1] * (width - len(one)) + one for one in batch], device=device)
            with torch.inference_mode():
                written = model.generate(ids.clamp(min=0), config, attention_mask=(ids >= 0).long())
            lengths += [
                row.index(stop) + 1 if stop in row else len(row) for row in written[:, width:].tolist()
            ]
        return lengths

    def generate_batch(rows: int) -> list[int]:
        # On a CPU it would otherwise take most of the machine's memory. This leaves room for every row at once.
        pages = n * sum(2 + (len(one) + options.max_new_tokens) // 32 for one in prompts)
        sizes = (
            {"page_size": 32, "num_blocks": pages, "max_batch_tokens": 512} if device.type == "cpu" else {}
        )
        batching = ContinuousBatchingConfig(max_requests_per_batch=rows, **sizes)
        return [len(one.generated_tokens) for one in model.generate_batch(prompts, config, batching).values()]

    sides: dict[str, Callable[[int], list[int]]] = {
        one.__name__: one for one in (rayapp, generate, generate_batch)
    }
    print(f"prompts of {sorted(map(len, prompts))} tokens")
    model(torch.tensor(prompts[:1], device=device))  # Reads the weights from the disk.
    rates = defaultdict(list)
    for repeat in range(options.repeats):
        for side in options.sides:
            name, rows = side.split(":")
            torch.manual_seed(repeat)
            began = time.monotonic()
            lengths = sides[name](int(rows))
            seconds = time.monotonic() - began
            assert len(lengths) == n * len(prompts) and min(lengths), f"{name} left completions out"
            rates[side].append(sum(lengths) / seconds)
            quartiles = np.quantile(lengths, np.linspace(0, 1, 5)).round().tolist()
            print(f"{side}: {sum(lengths):,} tokens in {seconds:.1f} s, quartiles {quartiles}", flush=True)
    medians = {side: report(f"{side}, tokens a second", values, 0) for side, values in rates.items()}
    ours, *peers = medians.values()
    if peers:
        print(f"speed {ours / max(peers):.2f}x the best peer's")


if __name__ == "__main__":
    main()
