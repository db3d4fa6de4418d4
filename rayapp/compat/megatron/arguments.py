"""The flags of `preprocess_data.py`, in argparse because scripts rely on abbreviating them."""

import argparse
import functools

from rayapp.compat.megatron.preprocess import TOKENIZER_TYPES, preprocess
from rayapp.pipeline.command import command


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    with command() as progress:
        preprocess(options, progress)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rayapp megatron", description="Write token files as Megatron does.")
    verbs = parser.add_subparsers(dest="verb", required=True)
    flag = verbs.add_parser("preprocess", help="Tokenize JSON Lines into .bin and .idx files.").add_argument
    flag("--input", required=True, help="JSON Lines, also compressed. A glob's files are joined.")
    flag("--output-prefix", required=True, help="Gets _KEY_document.bin and .idx.")
    flag("--json-keys", nargs="+", default=["text"], help="Each gets a corpus.")
    flag("--append-eod", action="store_true", help="End each document with the end-of-document id.")
    flag("--tokenizer-type", default=TOKENIZER_TYPES[0], help=", ".join(TOKENIZER_TYPES))
    flag("--tokenizer-model", help="For HuggingFaceTokenizer, a folder or a hub name.")
    flag("--vocab-file", help="For GPT2BPETokenizer.")
    flag("--merge-file", help="For GPT2BPETokenizer.")
    flag("--vocab-size", type=int, help="For NullTokenizer, its end-of-document id.")
    special = functools.partial(flag, dest="include_special_tokens", default=False)
    special("--tokenizer-hf-include-special-tokens", action="store_true", help="Add BOS and the like.")
    special("--tokenizer-hf-no-include-special-tokens", action="store_false", help="The default.")
    flag("--legacy-tokenizer", action="store_true", help="Treat special tokens as older Megatron does.")
    flag("--trust-remote-code", action="store_true", help="Run the tokenizer's own code.")
    flag("--split-sentences", action="store_true", help="One sequence for each sentence, by NLTK's Punkt.")
    flag("--keep-newlines", action="store_true", help="A sentence keeps the white space after it.")
    flag("--lang", default="english", help="Punkt's language.")
    flag("--partitions", type=int, default=1, help="Distribute the documents over parts, and join those.")
    flag("--keep-sequential-samples", action="store_true", help="Keep the order with several partitions.")
    flag("--local", action="store_true", help="Work in this process, without Ray.")
    for name in "--workers", "--log-interval":
        flag(name, type=int, help="Has no effect.")
    for name in "--tokenizer-hf-use-fast", "--tokenizer-hf-no-use-fast":
        flag(name, action="store_true", help="Has no effect.")
    return parser
