"""Checks GGUF exports in llama.cpp against transformers: ids, chat prompts, greedy tokens and stopping.

    micromamba create --prefix /tmp/llamacpp --channel conda-forge llama.cpp
    python -m benchmarks.llama_cpp /tmp/llamacpp/bin/llama-server TEXT... [--models NAME...]

A name is one of the tiny models, `trained-llama` or `trained-qwen2` for a run with a tokenizer that rayapp
trains, or any model. It exits with 1 if the ids, a chat's prompt or a float32 model's tokens differ.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import unicodedata
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import rayapp
from rayapp.data.read.files import find_files
from rayapp.evaluation.reading import read_texts
from rayapp.models.inference import load_on_cpu
from tests import ggufs

TRAINED = ("trained-llama", "trained-qwen2")
ODD_TEXTS = [
    "I'LL say it's 1234567 o'clock,  or 3.14159...\n\n\tdef f(x):\r\n        return x  \n",
    "naïve café, 東京 🙂👍🏽 Привет مرحبا",
    "  two spaces, a/b/c and CamelCaseWords",
    "a<|endoftext|>b <|endoftext|> c",
]
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Red."},
        {"role": "user", "content": "And another?"},
    ],
]
_TEXTS_PER_FILE, _CHARS, _PROMPTS, _NEW_TOKENS = 150, 1000, 3, 24
Ask = Callable[..., Any]


@contextmanager
def serving(program: str, file: str) -> Iterator[Ask]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path: str, **body: Any) -> Any:
        data, kind = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        return json.load(opener.open(urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, kind)))

    # A cache in float32 leaves the weights as the only thing that is rounded.
    flags = (
        f"--host 127.0.0.1 --port {port} --offline -t 1 -np 1 -c 512 -fa off -ctk f32 -ctv f32 --no-warmup"
    )
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([program, "-m", file, *flags.split()], stdout=log, stderr=log)
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.05)
            else:
                log.seek(0)
                sys.exit(f"llama.cpp does not load {file}:\n{log.read()[-2000:]}")
            yield ask
        finally:
            server.kill()
            server.wait()


def train(folder: Path, model_type: str, texts: list[str]) -> str:
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    recipe = {
        "name": "trained",
        "storage": str(folder),
        "tokenizer": {"train": {"vocab_size": 2000}},
        "model": {"architecture": ggufs.SHAPE | {"model_type": model_type, "initializer_range": 0.15}},
        "data": {"sequence_length": 64, "sources": {"a": {"path": str(folder / "a.jsonl")}}},
        "train": {"steps": 10, "batch_size": 4, "eval_rows": 2},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return rayapp.train(folder / "recipe.yaml", local=True).folder


def comparable(name: str, texts: list[str], tokenizer: Any) -> list[str]:
    """Leaves out the texts that the export warns of, and says how many."""
    definition, kept = json.loads(tokenizer.backend_tokenizer.to_str()), texts
    if "NFC" in str(definition["normalizer"]):
        kept = [text for text in kept if unicodedata.is_normalized("NFC", text)]
    if "{M}" in str(definition["pre_tokenizer"]):
        kept = [text for text in kept if not any(unicodedata.category(one)[0] == "M" for one in text)]
    if len(kept) < len(texts):
        print(f"{name}: {len(texts) - len(kept)} texts with combining marks are left out")
    return kept


def check(program: str, name: str, texts: list[str], dtypes: list[str], folder: Path) -> bool:
    if name in TRAINED:
        source = train(folder, name.removeprefix("trained-"), texts)
        location, tokenizer = f"{source}/model", PreTrainedTokenizerFast.from_pretrained(f"{source}/model")
    else:
        source = location = ggufs.make_model(folder / "model", name, texts) if name in ggufs.MODELS else name
        tokenizer = AutoTokenizer.from_pretrained(location)
    model, chats = load_on_cpu(location, False), CHATS if tokenizer.chat_template else []
    prompts = [tokenizer.encode(text)[:100] for text in sorted(texts[:_TEXTS_PER_FILE], key=len)[-_PROMPTS:]]
    prompts += [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats
    ]
    stops = [tokenizer.eos_token_id, *filter(None, [tokenizer.get_vocab().get("<|im_end|>")])]
    # The server refuses a reply that is no UTF-8, so neither side may write a part of a character.
    parts = [number for number in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([number])]
    settings = {
        "max_new_tokens": _NEW_TOKENS,
        "do_sample": False,
        "eos_token_id": stops,
        "suppress_tokens": parts,
    }
    expected = [model.generate(torch.tensor([ids]), **settings) for ids in prompts]
    expected = [whole[0, len(ids) :].tolist() for whole, ids in zip(expected, prompts, strict=True)]
    texts = comparable(name, texts + ODD_TEXTS, tokenizer)
    passed = True
    for dtype in dtypes:
        with serving(
            program, rayapp.export(source, folder / f"{dtype}.gguf", format="gguf", dtype=dtype)
        ) as ask:
            greedy = {
                "temperature": 0,
                "n_predict": _NEW_TOKENS,
                "return_tokens": True,
                "cache_prompt": False,
            }
            banned = [[number, False] for number in parts]
            counts = {
                "ids": [
                    ask("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
                    for text in texts
                ],
                "chat prompts": [
                    ask("tokenize", content=ask("apply-template", messages=chat)["prompt"], add_special=True)[
                        "tokens"
                    ]
                    == ids
                    for chat, ids in zip(chats, prompts[_PROMPTS:], strict=True)
                ],
                "stop tokens": [
                    ask("completion", prompt=prompts[0], **greedy, logit_bias=[[stop, 1000]])["stop_type"]
                    == "eos"
                    for stop in stops
                ],
                "greedy replies": [
                    ask("completion", prompt=ids, **greedy, logit_bias=banned)["tokens"] == tokens
                    for ids, tokens in zip(prompts, expected, strict=True)
                ],
            }
        print(
            f"{name}, {dtype}:", ", ".join(f"{key} {sum(same)}/{len(same)}" for key, same in counts.items())
        )
        passed &= all(
            all(same) for key, same in counts.items() if dtype == "float32" or key != "greedy replies"
        )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("server", help="the path of llama-server")
    parser.add_argument("texts", nargs="+", help="files of text to tokenize")
    parser.add_argument("--models", nargs="+", default=[*ggufs.MODELS, *TRAINED])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "q8_0"])
    options = parser.parse_args()
    texts = []
    for path in options.texts:
        found = [text[:_CHARS] for _, text in read_texts(find_files([path]), "text") if isinstance(text, str)]
        texts += found[:: max(1, len(found) // _TEXTS_PER_FILE)][:_TEXTS_PER_FILE]
    passed = True
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            passed &= check(options.server, name, texts, options.dtypes, Path(folder))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
