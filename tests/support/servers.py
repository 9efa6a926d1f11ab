"""Real servers on loopback, each started and ended by the test that needs it."""

import base64
import http.client
import http.server
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from ckptflow.service.servers import free_port

BIN = Path(sys.executable).parent
CKPTFLOW = str(BIN / "ckptflow")


def wait_for(look, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError):
            if found := look():
                return found
        assert time.monotonic() < deadline, "what was waited for did not happen"
        time.sleep(0.1)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def process(command, log, cwd=None, **environment):
    with open(log, "ab") as file:
        command, environment = [str(word) for word in command], {**os.environ, **environment}
        child = subprocess.Popen(command, stdout=file, stderr=file, env=environment, cwd=cwd)
    try:
        yield child
    finally:
        child.terminate()
        try:
            child.wait(60)
        finally:
            child.kill()


class Api:
    """Prefect's REST API, by plain HTTP."""

    def __init__(self, url):
        self.url, self.headers = url, {"Content-Type": "application/json"}

    def get_csrf_token(self):
        with urllib.request.urlopen(f"{self.url}/csrf-token?client=tests") as response:
            token = json.load(response)["token"]
        self.headers |= {"Prefect-Csrf-Client": "tests", "Prefect-Csrf-Token": token}

    def post(self, path, body, method="POST"):
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), self.headers, method=method
        )
        for _ in range(50):
            try:
                with urllib.request.urlopen(request, timeout=60) as response:
                    return json.loads(response.read() or "null")
            except urllib.error.HTTPError as error:
                if error.code != 503:  # which says that SQLite is busy
                    raise
            time.sleep(0.2)
        raise TimeoutError(f"{path} stays unavailable")

    def send(self, payload):
        event = {"id": str(uuid.uuid4()), "occurred": datetime.now(UTC).isoformat()}
        event |= {"event": "training.finished", "resource": {"prefect.resource.id": "run.x"}}
        self.post("/events", [{**event, "payload": payload}])

    def runs(self, name, *states):
        wanted = {"name": {"like_": name}, "state": {"type": {"any_": states}}}
        return self.post("/flow_runs/filter", {"flow_runs": wanted})

    def ended(self, name, count=1):
        def look():
            runs = self.runs(name, "COMPLETED", "FAILED", "CRASHED", "CANCELLED")
            return len(runs) >= count and runs

        return wait_for(look)

    def deployment(self, flow):
        return self.post("/deployments/filter", {"flows": {"name": {"any_": [flow]}}})[0]

    def start(self, flow, **parameters):
        path = f"/deployments/{self.deployment(flow)['id']}/create_flow_run"
        return self.post(path, {"parameters": parameters})

    def wait_for_end(self, run):
        ended = {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}}
        wanted = {"flow_runs": {"id": {"any_": [run["id"]]}, "state": ended}}
        return wait_for(lambda: self.post("/flow_runs/filter", wanted))[0]

    def of_run(self, kind, run):
        return self.post(f"/{kind}/filter", {kind: {"flow_run_id": {"any_": [run["id"]]}}})

    def events(self, name, word):
        found = self.post("/events/filter", {"filter": {"event": {"name": [name]}}})["events"]
        return [event["payload"] for event in found if word in json.dumps(event["payload"])]


def _port_with_twin():
    """SeaweedFS also takes each port plus 10000."""
    while True:
        port = random.randrange(10000, 20000)
        if not is_listening(port) and not is_listening(port + 10000):
            return port


@contextmanager
def seaweed(folder, weed):
    """An S3 server with the bucket `bucket`. Yields the environment that reaches it."""
    import s3fs

    credentials = [{"accessKey": "KEY", "secretKey": "SECRET"}]
    actions = ["Admin", "Read", "Write", "List", "Tagging"]
    identities = {"identities": [{"name": "t", "credentials": credentials, "actions": actions}]}
    (folder / "s3.json").write_text(json.dumps(identities))
    ports = {name: _port_with_twin() for name in ("master", "volume", "filer", "s3")}
    command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=0"]
    command += ["-volume.preStopSeconds=0", "-s3.port.iceberg=0", f"-s3.config={folder}/s3.json"]
    command += [f"-{name}.port={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3']}"
    with process(command, folder / "log", cwd=folder) as server:
        wait_for(lambda: is_listening(ports["s3"]))
        fs = s3fs.S3FileSystem(key="KEY", secret="SECRET", endpoint_url=endpoint)
        wait_for(lambda: fs.exists("bucket") or fs.mkdir("bucket"))
        wait_for(lambda: fs.pipe_file("bucket/ready", b"1") or True)
        try:
            yield {
                "AWS_ACCESS_KEY_ID": "KEY",
                "AWS_SECRET_ACCESS_KEY": "SECRET",
                "AWS_ENDPOINT_URL": endpoint,
            }
        finally:
            server.kill()  # its own shutdown takes many seconds
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def azurite(folder, program):
    """An Azure server with the container `bucket`. Yields fsspec's settings for it."""
    from azure.storage.blob import BlobServiceClient

    port, key = free_port(), base64.b64encode(b"secret").decode()
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", port, "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    connection = (
        f"DefaultEndpointsProtocol=http;AccountName=account;AccountKey={key};"
        f"BlobEndpoint=http://127.0.0.1:{port}/account;"
    )
    with process(command, folder / "log", cwd=folder, AZURITE_ACCOUNTS=f"account:{key}"):
        wait_for(lambda: is_listening(port))
        BlobServiceClient.from_connection_string(connection).create_container("bucket")
        yield {"connection_string": connection}


@contextmanager
def gcs_emulator(folder):
    """A Google Cloud Storage server with the bucket `bucket`. Yields fsspec's settings for it."""
    port = free_port()
    # Its own server answers one connection at a time.
    script = f"""
import http.server, time
http.server.HTTPServer = http.server.ThreadingHTTPServer
http.server.HTTPServer.request_queue_size = 128
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", {port}, in_memory=True, default_bucket="bucket").start()
time.sleep(3600)
"""
    with process([sys.executable, "-c", script], folder / "log", cwd=folder):
        wait_for(lambda: is_listening(port))
        yield {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}"}


class Proxy(http.server.ThreadingHTTPServer):
    """Relays to a local server. `fault(method, path)` may give a status, or a word.

    The words are drop, cut, lose, flip (a bit of the body) and encrypt (as KMS hides a part's MD5).
    """

    def __init__(self, target):
        super().__init__(("127.0.0.1", free_port()), _Relay)
        self.target, self.url = target.split("/")[2], f"http://127.0.0.1:{self.server_port}"
        self.fault, self.log = lambda method, path: None, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients that hang up are part of the tests."""


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        self.close_connection = bool(fault)
        if isinstance(fault, int):
            self.send_response(fault)
            self.send_header("Content-Length", "0")
            self.send_header("Connection", "close")
            self.end_headers()
        if fault == "drop" or isinstance(fault, int):
            return
        upstream = http.client.HTTPConnection(self.server.target, timeout=60)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        if b"encrypted" in body and self.command == "POST":  # a parser skips the spaces
            body = body.replace(b"encrypted", b"").replace(b"<Part>", b"<Part>" + b" " * 9, 1)
        if fault == "flip":
            body = bytes([body[0] ^ 1]) + body[1:]
        upstream.request(self.command, self.path, body, headers)
        response = upstream.getresponse()
        data = response.read()
        upstream.close()
        self.server.log.append((self.command, self.path, len(data), self.headers))
        if fault == "lose":  # it was done, but the client never hears so
            return
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if fault == "encrypt" and name.lower() == "etag":
                value = value.replace('"', '"encrypted', 1)
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        if response.getheader("Content-Length") is None:
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_PUT = do_POST = do_PATCH = do_HEAD = do_DELETE = relay

    def log_message(self, *_):
        pass
