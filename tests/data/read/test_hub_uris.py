"""hf://datasets/… through huggingface_hub's real client, against a mock of the hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pyarrow
import pyarrow.parquet
import pytest

import rayapp
from tests.helpers import cli, jsonl, sentences


class Hub(BaseHTTPRequestHandler):
    def entry(self, name):
        if (content := self.server.files.get(name)) is None:
            return {"type": "directory", "path": name, "oid": "0" * 40}
        return {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}

    def do_GET(self):
        url, files = urlparse(self.path), self.server.files
        path, folders = unquote(url.path), {name.rpartition("/")[0] for name in files}
        if match := re.fullmatch("/datasets/org/set/resolve/main/(.*)", path):
            start, end = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            self.answer(
                files[match[1]][int(start) : int(end or 1 << 30) + 1], 206 if "Range" in self.headers else 200
            )
        elif (match := re.fullmatch("/api/datasets/org/set/tree/main/?(.*)", path)) and match[1] in folders:
            below = [
                name
                for name in sorted({*files, *folders})
                if name and name.startswith(match[1]) and name != match[1]
            ]
            deep = "recursive=true" in url.query.lower()
            self.answer([self.entry(name) for name in below if deep or name.rpartition("/")[0] == match[1]])
        elif re.fullmatch("/api/datasets/org/set(/revision/main)?", path):
            self.answer({"id": "org/set", "sha": "0" * 40})
        else:
            self.answer({}, 404, "EntryNotFound" if "org/set/" in path else "RepoNotFound")

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.answer(
            [
                self.entry(name)
                for name in [*self.server.files, "data"]
                if re.search(f'[="]{name}(["&]|$)', asked)
            ]
        )

    def answer(self, content, status=200, error=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    folder = tmp_path / "set"
    (folder / "data").mkdir(parents=True)
    (folder / "README.md").write_text("A data set card.")
    (folder / "data/0.jsonl.gz").write_bytes(
        pyarrow.compress(jsonl(sentences(50)).encode(), "gzip", asbytes=True)
    )
    pyarrow.parquet.write_table(pyarrow.table({"text": sentences(70, seed=5)}), folder / "data/1.parquet")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}
        threading.Thread(target=server.serve_forever).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield {
            "HF_ENDPOINT": endpoint,
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": "",
        }
        server.shutdown()


def test_a_hub_data_set_gives_the_rows_of_its_local_copy(recipe, tmp_path, hub):
    paths = "data.sources.a.path=hf://datasets/org/set", "data.sources.b.path=hf://datasets/org/set/data/*"
    done = cli("peek", recipe, *paths, "train.batch_size=32", "--json", **hub)
    assert done.returncode == 0, done.stderr
    copies = {f"data.sources.{name}.path": tmp_path / "set/data" for name in "ab"}
    shown = json.loads(done.stdout)
    assert shown["batch_hash"] == rayapp.peek(recipe, copies | {"train.batch_size": 32}).batch_hash
    from_parquet = [
        row for row in shown["rows"] if "hf://datasets/org/set/data/1.parquet:" in row["origins"][0]
    ]
    assert {row["source"] for row in from_parquet} == {"a", "b"}


def test_a_data_set_that_is_not_there(recipe, hub):
    done = cli("prepare", recipe, "data.sources.a.path=hf://datasets/org/other", **hub)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "hf://datasets/org/other" in done.stderr
