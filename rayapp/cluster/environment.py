"""Environment variables, above all the driver's credentials and network settings, which its workers need."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic

from rayapp.cluster.fitter import Result
from rayapp.cluster.network import driver_interfaces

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


@contextmanager
def temporary_environment(variables: dict[str, str]) -> Iterator[None]:
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class WithCredentials(Generic[Result]):
    """A function that carries the variables with it. Ray would log a runtime environment and show it."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        own = {
            name: os.environ[name] for name in os.environ if name in _VARIABLES or name.startswith("FSSPEC_")
        }
        self._variables = _saved_hub_token() | _saved_aws_keys() | driver_interfaces() | own

    def __call__(self, *arguments: Any) -> Result:
        self.export()
        return self._function(*arguments)

    def export(self) -> None:
        """Set the variables in this process."""
        from fsspec import config

        os.environ.update(self._variables)
        # One try of a second is too few when all of a node's workers ask for its role's keys at once.
        os.environ.setdefault("AWS_METADATA_SERVICE_NUM_ATTEMPTS", "5")
        config.set_conf_env(config.conf)


def _saved_aws_keys() -> dict[str, str]:
    """Read what `aws configure` saved, if S3 is in use."""
    if "s3fs" not in sys.modules or "AWS_ACCESS_KEY_ID" in os.environ:
        return {}
    from botocore.session import Session

    profile = {key.upper(): value for key, value in Session().get_scoped_config().items()}
    profile |= {"AWS_DEFAULT_REGION": profile.get("REGION"), "AWS_ENDPOINT_URL": profile.get("ENDPOINT_URL")}
    return {name: profile[name] for name in _VARIABLES if profile.get(name)}


def _saved_hub_token() -> dict[str, str]:
    """Read what `hf auth login` saved."""
    from huggingface_hub.constants import HF_TOKEN_PATH

    path = Path(HF_TOKEN_PATH)
    return {"HF_TOKEN": path.read_text().strip()} if path.is_file() else {}
