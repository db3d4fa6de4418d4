"""The `rayapp` program."""

import signal
import sys

from rayapp.cli.commands import app
from rayapp.errors import Stopped, UserError
from rayapp.reporting.text import printable


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="rayapp")
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
