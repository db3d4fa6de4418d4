"""The real gcsfs, against a server that fails as it is told to."""

import asyncio
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import urlsplit

import fsspec
import pytest
from gcsfs.credentials import GoogleCredentials
from gcsfs.retry import ChecksumError, HttpError, get_storage_control_retry_config
from google.api_core import exceptions as api
from google.auth import exceptions as auth

from rayapp import storage
from rayapp.cluster.ray_worker import failure_of
from rayapp.storage import faults

URI, CONTENT = "gs://bucket/folder/a", b"kept"
FILE = {"name": "folder/a", "size": str(len(CONTENT)), "kind": "storage#object"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, path = self.server.status, urlsplit(self.path).path
        if status != 200:
            answer = json.dumps({"error": {"code": status, "message": "As told."}}).encode()
        elif path.startswith("/download"):
            answer = CONTENT
        else:
            self.server.received += body
            answer = json.dumps({"items": [FILE]} if path.endswith("/o") else FILE).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_GET

    def log_message(self, *_): ...


@pytest.fixture
def gcs(monkeypatch):
    """An outage, once begun, outlasts gcsfs's own retries and ends with rayapp's first pause."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.status, server.received, server.pauses = 200, b"", 0
    server.handle_error = lambda *_: None  # gcsfs asks two things at once, and hangs up on one.

    def pause(_):
        server.status, server.pauses = 200, server.pauses + 1

    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": address})
    monkeypatch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    monkeypatch.setattr(faults, "time", SimpleNamespace(monotonic=faults.time.monotonic, sleep=pause))
    monkeypatch.setattr(faults, "_answered", threading.Event())
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [408, 410, 429, 500, 502, 503, 504, 520])
def test_an_outage_is_waited_out(gcs, tmp_path, status):
    assert storage.exists(URI)
    verbs = [
        (lambda: storage.exists(URI), True),
        (lambda: storage.list_names("gs://bucket/folder"), ["a"]),
        (lambda: storage.read_bytes(URI), CONTENT),
        (lambda: storage.read_ranges("gs://bucket/folder", [("a", 0, 4)]), [CONTENT]),
        (lambda: storage.open_file(URI).read(), CONTENT),
        (lambda: storage.download_folder("gs://bucket/folder", tmp_path), None),
        (lambda: storage.create("gs://bucket/b", b"new content"), True),
    ]
    for verb, expected in verbs:
        gcs.status = status
        storage.filesystem(URI)[0].invalidate_cache()
        assert verb() == expected
    assert gcs.pauses == len(verbs)
    assert (tmp_path / "a").read_bytes() == CONTENT and b"new content" in gcs.received


@pytest.mark.parametrize("status", [400, 401, 403, 501])
def test_a_refusal_is_raised_at_once_and_prints_nothing(gcs, status, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("gcsfs"), "propagate", False)  # Past pytest's own handlers.
    assert storage.exists(URI)
    gcs.status = status
    with pytest.raises(OSError, match="As told") as raised:
        storage.read_bytes(URI)
    assert not gcs.pauses and not storage.is_transient(raised.value)
    assert capsys.readouterr().err == ""


def test_after_a_longer_outage_the_workers_are_started_again(gcs, monkeypatch):
    assert storage.exists(URI)
    monkeypatch.setattr(faults, "RETRY_SECONDS", 0)
    gcs.status = 503
    with pytest.raises(ConnectionError, match="As told") as raised:
        storage.read_bytes(URI)
    assert failure_of(raised.value, "a").retryable


@pytest.mark.parametrize(
    ("error", "passing"),
    [
        (api.ServiceUnavailable(""), True),
        (api.ResourceExhausted(""), True),
        (api.DeadlineExceeded(""), True),
        (api.Unknown(""), True),
        (api.PermissionDenied(""), False),
    ],
)
def test_faults_of_the_grpc_api(error, passing):
    """gcsfs asks it for each bucket's layout, and ends its own retries with a RetryError."""

    async def call():
        raise error

    with pytest.raises(api.RetryError if passing else api.PermissionDenied) as raised:
        asyncio.run(get_storage_control_retry_config(timeout=0)(call)())
    assert (storage.is_transient(raised.value), storage.is_transient(error)) == (passing, passing)


@pytest.mark.parametrize(
    ("error", "passing"),
    [
        (auth.RefreshError("temporarily_unavailable", retryable=True), True),
        (auth.TransportError("No answer."), True),
        (auth.RefreshError("invalid_grant"), False),
    ],
)
def test_faults_in_renewing_a_token(error, passing):
    credentials = GoogleCredentials("project", "read_only", "anon")
    credentials.credentials = Mock(valid=False, refresh=Mock(side_effect=error))
    with pytest.raises((HttpError, auth.TransportError)) as raised:
        credentials.maybe_refresh()
    assert storage.is_transient(raised.value) == passing


@pytest.mark.parametrize("error", [ChecksumError(), HttpError({"code": "503"})])
def test_what_else_gcsfs_retries(error):
    assert storage.is_transient(error)
