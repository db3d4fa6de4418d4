"""The test of damaged files, with many more seeds."""

import argparse
import contextlib
import functools
import io
import itertools
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from rayapp.data.read import fingerprints
from tests.damage import KINDS, WAYS, Stored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    options = parser.parse_args()
    fingerprints._SETTLED_SECONDS = -1
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:

        @functools.cache
        def stored(store: Any) -> Stored:
            return Stored(store, Path(tempfile.mkdtemp(dir=scratch)))

        for kind, way, seed in itertools.product(options.kinds, WAYS, range(options.seeds)):
            try:
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    succeeded = stored(KINDS[kind].store).damage_and_run(KINDS[kind], way, seed)
                outcomes["undisturbed" if succeeded else "refused"] += 1
            except Exception as error:
                outcomes["wrong"] += 1
                print(f"{kind}, {way}, seed {seed}: {error!r}", flush=True)
    print(", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items()))
    raise SystemExit(bool(outcomes["wrong"]))


if __name__ == "__main__":
    main()
