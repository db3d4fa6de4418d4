"""ColossalChat's flags, in argparse because scripts rely on abbreviating them."""

import argparse
import json

from rayapp import storage
from rayapp.compat.colossal.outputs import FORMATS
from rayapp.compat.colossal.prepare import prepare
from rayapp.pipeline.command import command


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    with command() as progress:
        if options.verb == "dummy":
            uris = [storage.join(options.data_dir, f"dummy-{number}.jsonl") for number in range(3)]
            line = json.dumps(FORMATS[options.data_type].dummy_record) + "\n"
            for uri in uris:
                storage.write_bytes(uri, line.encode() * 1001)
            progress.note(f"Wrote {', '.join(uris)}")
        else:
            prepare(options, progress)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rayapp colossal", description="Prepare data as ColossalChat does.")
    verbs = parser.add_subparsers(dest="verb", required=True)

    flag = verbs.add_parser("prepare", help="Tokenize JSONL files into JSONL and Arrow parts.").add_argument
    flag("--type", required=True, choices=FORMATS)
    flag("--data_input_dirs", required=True, help="Folders of *.jsonl files, separated by commas.")
    flag("--tokenizer_dir", required=True, help="A folder or a hub name.")
    flag("--conversation_template_config", help="JSON with chat_template, system_message, end_of_assistant.")
    flag("--data_cache_dir", default="cache")
    flag("--data_jsonl_output_dir", default="jsonl_output")
    flag("--data_arrow_output_dir", default="arrow_output")
    flag("--max_length", type=int, default=4096, help="Tokens in a row.")
    flag("--num_spliced_dataset_bins", type=int, default=10, help="The number of output parts.")
    flag("--num_samples_per_datafile", type=int, default=-1, help="If above 0, a sample for each part.")
    flag("--trust_remote_code", action="store_true", help="Run the tokenizer's own code.")
    flag("--local", action="store_true", help="Work in this process, without Ray.")

    flag = verbs.add_parser("dummy", help="Write three files of 1,001 rows to try `prepare` on.").add_argument
    flag("--data_dir", required=True)
    flag("--data_type", required=True, choices=FORMATS)
    return parser
