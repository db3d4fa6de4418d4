"""Telling a store's transient errors from permanent ones, and retrying after them."""

import errno
import functools
import logging
import random
import re
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rayapp.errors import brief, causes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

RETRY_SECONDS = 120
_LONGEST_PAUSE_SECONDS = 8
# By name, since the clients of S3, GCS and the hub share no base class and need not be installed.
_TRANSIENT_TYPES = re.compile(
    "Connect|Timeout|Disconnected|TransportError|ProtocolError"
    "|Payload|IncompleteRead|Streaming|ChecksumError|NoCredentials|CredentialRetrieval"
    "|^Unknown$"  # gRPC's fault of a server, which has no HTTP status.
)
# A server that lacks a feature (501, 505) or is full (507) will say the same next time.
_TRANSIENT_STATUSES = {408, 429, *range(500, 600)} - {501, 505, 507}
_GCS_UPLOAD_LOST = 410
_TRANSIENT_CODES = {errno.EBUSY, errno.ESTALE, getattr(errno, "EREMOTEIO", errno.EBUSY)}

_answered = threading.Event()
# gcsfs logs the traceback of each error that it raises, which Python would print for want of a handler.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def enable_retries() -> None:
    """Call once a store has answered. Until then a fault more likely means a wrong address, and is raised."""
    _answered.set()


def is_transient(error: BaseException) -> bool:
    return any(map(_has_transient_sign, causes(error)))


def is_full(error: BaseException) -> bool:
    """Libraries written in Rust, such as safetensors, give the code only in their message."""
    return any(
        getattr(error, "errno", None) == code or f"(os error {code})" in str(error)
        for code in (errno.ENOSPC, errno.EDQUOT)
    )


def _has_transient_sign(error: BaseException) -> bool:
    status = _http_status(error)
    return (
        status in _TRANSIENT_STATUSES
        or (status == _GCS_UPLOAD_LOST and type(error).__module__.startswith("gcsfs"))
        or getattr(error, "retryable", None) is True  # Google's verdict on a token that was not renewed.
        or getattr(error, "errno", None) in _TRANSIENT_CODES
        or any(_TRANSIENT_TYPES.search(kind.__name__) for kind in type(error).__mro__)
    )


def _http_status(error: BaseException) -> int | None:
    """Each client library keeps the status in another attribute."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    elif type(error).__module__.startswith(("gcsfs", "google")):
        status = getattr(error, "code", None)
    else:  # requests and httpx; aiohttp
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return int(status) if isinstance(status, int | str) and str(status).isdecimal() else None


def retrying(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Retry an idempotent function after transient errors, for as long as an outage usually lasts."""

    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        deadline, pause = time.monotonic() + RETRY_SECONDS, 0.25
        while True:
            try:
                return function(*arguments, **options)
            except Exception as error:
                if not (is_transient(error) and _answered.is_set() and time.monotonic() < deadline):
                    if type(error).__module__.startswith(("botocore", "aiohttp", "gcsfs", "google")):
                        raise (ConnectionError if is_transient(error) else OSError)(brief(error)) from error
                    raise
            time.sleep(pause * random.uniform(0.5, 1))  # So that a thousand workers do not return at once.
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    return wrapper
