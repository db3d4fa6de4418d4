"""`python -m benchmarks.layouts NAME` measures tensor, context and expert parallelism, and QLoRA."""

import argparse

from benchmarks.layouts import families, qlora, shares, traced
from rayapp.models.build import silence_transformers

parser = argparse.ArgumentParser(description=__doc__)
commands = parser.add_subparsers(required=True)
for name, module in {"traced": traced, "shares": shares, "families": families, "qlora": qlora}.items():
    command = commands.add_parser(name, description=module.__doc__)
    command.set_defaults(run=module.main)
    getattr(module, "add_arguments", lambda _: None)(command)

if __name__ == "__main__":
    silence_transformers()
    options = parser.parse_args()
    options.run(options)
