"""The driver's credentials and network settings, for the processes that work for it.

They travel inside the function that needs them. Ray would log a runtime environment and show it on its dashboard.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from rayapp.cluster.network import driver_interfaces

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
        self._variables = (
            _saved_hub_token()
            | _saved_aws_keys()
            | driver_interfaces()
            | {
                name: value
                for name, value in os.environ.items()
                if name in _VARIABLES or name.startswith("FSSPEC_")
            }
        )

    def __call__(self, *arguments: Any) -> Result:
        self.export()
        return self._function(*arguments)

    def export(self) -> None:
        """To this process's environment."""
        from fsspec import config

        os.environ.update(self._variables)
        # One try of a second is too few when all of a node's workers ask for its role's keys at once.
        os.environ.setdefault("AWS_METADATA_SERVICE_NUM_ATTEMPTS", "5")
        config.set_conf_env(config.conf)


def _saved_aws_keys() -> dict[str, str]:
    """Of `aws configure`, if S3 is in use."""
    if "s3fs" not in sys.modules or "AWS_ACCESS_KEY_ID" in os.environ:
        return {}
    from botocore.session import Session

    profile = {key.upper(): value for key, value in Session().get_scoped_config().items()}
    profile |= {"AWS_DEFAULT_REGION": profile.get("REGION"), "AWS_ENDPOINT_URL": profile.get("ENDPOINT_URL")}
    return {name: profile[name] for name in _VARIABLES if profile.get(name)}


def _saved_hub_token() -> dict[str, str]:
    """Of `hf auth login`."""
    from huggingface_hub.constants import HF_TOKEN_PATH

    path = Path(HF_TOKEN_PATH)
    return {"HF_TOKEN": path.read_text().strip()} if path.is_file() else {}
