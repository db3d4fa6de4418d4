"""A real S3 server on loopback."""

import contextlib
import json
import re
import shutil
import socket
import urllib.request
import uuid
from collections import Counter

import s3fs

from tests.helpers import missing, wait_for
from tests.processes import free_port, started

KEY, SECRET = "rayapp-tests", "secret-not-to-be-seen"


class Seaweed(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.program = folder, shutil.which("weed")
        if not self.program:
            missing("SeaweedFS's `weed` is not on the PATH")
        self._shared = None
        parts = ("master", "volume", "filer", "s3")
        self.ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        self.ports["metricsPort"] = free_port()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": KEY, "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={self.folder}", "-s3", "-s3.port.iceberg=0"]
        options += [f"-s3.config={self.folder}/s3.json", "-volume.max=200", "-master.volumeSizeLimitMB=64"]
        options += ["-master.raftHashicorp", "-master.telemetry=false"]
        options += [f"-{name}={port}" for name, port in self.ports.items()]
        server = self.enter_context(started(self.program, "server", *options))
        wait_for(lambda: self._listens() or server.poll() is not None, 60)
        assert server.poll() is None, server.output()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports["s3.port"])) == 0

    @contextlib.contextmanager
    def down(self):
        self.close()
        yield
        self.start()

    def traffic(self, uri):
        """The server's own counts for a URI's bucket: `requests`, those of each kind such as `GET`, and `bytes` sent."""
        # It counts a request after it has answered.
        wait_for(lambda: not re.search(r"^SeaweedFS_s3_in_flight_requests\S* [1-9]", self._metrics(), re.M))
        counts = Counter()
        for line in self._metrics().splitlines():
            if f'bucket="{uri.split("/")[2]}"' in line:
                count = float(line.rpartition(" ")[2])
                if kind := re.match(r'SeaweedFS_s3_request_total\{.*type="(\w+)"', line):
                    counts.update({"requests": int(count), kind[1]: int(count)})
                elif line.startswith("SeaweedFS_s3_bucket_traffic_sent_bytes_total"):
                    counts["bytes"] += int(count)
        return counts

    def _metrics(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.ports['metricsPort']}/metrics") as answer:
            return answer.read().decode()

    def new_folder(self):
        """In a bucket that tests share, as each new bucket takes several of the server's volumes."""
        self._shared = self._shared or self.new_bucket()
        return f"{self._shared}/{uuid.uuid4().hex[:8]}"

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        s3fs.S3FileSystem().mkdir(name)
        return f"s3://{name}"
