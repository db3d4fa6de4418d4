"""Names all missing packages at once, before any import can fail on the first."""

from importlib.util import find_spec

# By module. transformers brings the others.
_NEEDED = {
    **{name: name for name in ("torch", "transformers", "pydantic", "psutil", "xxhash", "tensorboardX")},
    "pynvml": "nvidia-ml-py",
}

if __name__ == "__main__":
    if missing := [package for module, package in _NEEDED.items() if not find_spec(module)]:
        raise SystemExit(
            f"Packages are missing: pip install --constraint constraints.txt {' '.join(missing)}"
        )
    from benchmarks.gpu.command import main

    raise SystemExit(main())
