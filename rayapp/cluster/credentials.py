"""The driver's credentials, for the processes that work for it.

They travel inside the function that needs them. Ray would log a runtime environment and show it on its dashboard.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

_VARIABLES = (
    "HF_TOKEN",
    "HF_ENDPOINT",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
)


class WithCredentials(Generic[Result]):
    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self._variables = _saved_hub_token() | {
            name: value
            for name, value in os.environ.items()
            if name in _VARIABLES or name.startswith("FSSPEC_")
        }

    def __call__(self, *arguments: Any) -> Result:
        from fsspec import config

        os.environ.update(self._variables)
        config.set_conf_env(config.conf)
        return self._function(*arguments)


def _saved_hub_token() -> dict[str, str]:
    """Of `hf auth login`."""
    from huggingface_hub.constants import HF_TOKEN_PATH

    path = Path(HF_TOKEN_PATH)
    return {"HF_TOKEN": path.read_text().strip()} if path.is_file() else {}
