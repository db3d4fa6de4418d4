"""Telling a store's passing faults from lasting ones, and waiting them out."""

import errno
import functools
import random
import re
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rayapp.errors import brief, causes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PATIENCE_SECONDS = 120
_LONGEST_PAUSE_SECONDS = 8
# By name, since the clients of S3, GCS and the hub share no base class and need not be installed.
_PASSING_TYPES = re.compile(
    "Connect|Timeout|Disconnected|Payload|IncompleteRead|Streaming|ProtocolError|NoCredentials|CredentialRetrieval"
)
_PASSING_CODES = {errno.EBUSY, errno.ESTALE, getattr(errno, "EREMOTEIO", errno.EBUSY)}

_answered = threading.Event()


def wait_out_faults() -> None:
    """Call once a store has answered. Until then a fault more likely means a wrong address, and is raised."""
    _answered.set()


def is_passing(error: BaseException) -> bool:
    return any(map(_passes, causes(error)))


def _passes(error: BaseException) -> bool:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return (
        status in (408, 429, 500, 502, 503, 504)
        or getattr(error, "errno", None) in _PASSING_CODES
        or any(_PASSING_TYPES.search(kind.__name__) for kind in type(error).__mro__)
    )


def patient(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For work that may be done twice. It is tried again for as long as an outage usually lasts."""

    @functools.wraps(function)
    def retrying(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.25
        while True:
            try:
                return function(*arguments, **options)
            except Exception as error:
                if not (is_passing(error) and _answered.is_set() and time.monotonic() < deadline):
                    if type(error).__module__.startswith(("botocore", "aiohttp", "gcsfs", "google")):
                        raise (ConnectionError if is_passing(error) else OSError)(brief(error)) from error
                    raise
            time.sleep(pause * random.uniform(0.5, 1))  # So that a thousand workers do not return at once.
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    return retrying
