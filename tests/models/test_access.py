"""A gated model, through huggingface_hub's real client against a mock of the hub on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.helpers import cli

TOKEN = "hf_accepted"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        content, status, error = (
            self.server.files.get(name, b"[]" if "/tree/" in self.path else None),
            200,
            None,
        )
        if content is None:
            status, error = 404, "EntryNotFound"
        elif name.endswith(".safetensors") and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            status, error = 401, "GatedRepo"
        body = b"" if error else content
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": "0" * 40,
        }
        for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.downloads.append(name)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(unbroken, recipe, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in Path(unbroken.folder, "model").iterdir()}
        server.downloads = []
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        variables |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub")}
        overrides = ["model={pretrained: org/gated}", "tokenizer=null", "--local"]
        server.run = lambda verb, token: cli(verb, recipe, *overrides, HF_TOKEN=token, **variables)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_access_is_checked_before_anything_is_tokenized_or_downloaded(hub, tmp_path):
    done = hub.run("train", "hf_other")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert "org/gated: it is gated. Accept its terms" in done.stderr
    assert "hf_other" not in done.stderr
    assert not list(tmp_path.glob("runs/tokens/*.shard"))

    assert hub.run("prepare", TOKEN).returncode == 0
    assert "model.safetensors" not in hub.downloads


def test_a_model_with_only_pickled_weights(hub):
    hub.files["pytorch_model.bin"] = hub.files.pop("model.safetensors")
    assert "org/gated has no .safetensors weights" in hub.run("prepare", TOKEN).stderr
