"""SeaweedFS on loopback, and a relay in front of it that shows and stalls requests."""

import contextlib
import http.client
import json
import os
import re
import socket
import threading

from harness import CACHE, PATIENCE_S, free_port, output_of, wait_for

BUCKET = "traces"
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "secret"}
PORTS = [
    f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")
]


def environment(port, **changes):
    """With no way to reach anything but that port."""
    inherited = {k: v for k, v in os.environ.items() if not re.match("AWS_|.*_proxy$", k, re.I)}
    return inherited | KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"} | changes


def certify(folder, address):
    """Makes `store.key` and `store.pem`, and returns the certificate of their authority."""
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-days", "2"]
    output_of(*new, "-subj", "/CN=tests", "-keyout", "ca.key", "-out", "ca.pem", cwd=folder)
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-keyout", "store.key", "-out", "store.pem"]
    uses = ["-addext", f"subjectAltName=IP:{address}", "-addext", "basicConstraints=CA:FALSE"]
    output_of(*new, "-subj", "/CN=store", *signed, *uses, cwd=folder)
    return folder / "ca.pem"


class Store:
    def __init__(self, rig, tls_address=None):
        """With `tls_address`, which must be in a private network, S3 is served there."""
        self.rig, self.folder = rig, rig.folder / "store"
        self.folder.mkdir()
        self.log = (self.folder / "log").open("w")
        self.ports = {name: free_port() for name in PORTS}
        self.port, self.env = self.ports["s3.port"], environment(self.ports["s3.port"])
        credentials = [dict(zip(["accessKey", "secretKey"], KEYS.values(), strict=True))]
        identity = {
            "name": "tester",
            "credentials": credentials,
            "actions": ["Read", "List", "Write"],
        }
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.address, self.flags = tls_address or "127.0.0.1", []
        if tls_address:
            self.flags = ["-s3.key.file=store.key", "-s3.cert.file=store.pem"]
            self.env["AWS_ENDPOINT_URL"] = f"https://{tls_address}:{self.port}"
            self.env["SSL_CERT_FILE"] = str(certify(self.folder, tls_address))
        self.start()

    def start(self):
        self.process = self.rig.start(
            *(CACHE / "operations/conda/bin/weed", "server", "-dir=.", "-s3", "-s3.config=s3.json"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-s3.ip.bind={self.address}", *self.flags),
            "-s3.port.iceberg=0",
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=64"),
            *(
                "-volume.preStopSeconds=0",
                "-filer.localSocket=filer.sock",
                "-s3.localSocket=s3.sock",
            ),
            *(f"-{name}={port}" for name, port in self.ports.items()),
            cwd=self.folder,
            stdout=self.log,
            stderr=self.log,
        )
        wait_for(self.make_bucket, "the store")
        wait_for(self.is_listening, "its S3 gateway")

    def is_listening(self):
        with contextlib.suppress(ConnectionError):
            return socket.create_connection((self.address, self.port)).close() is None

    def make_bucket(self):
        assert self.process.poll() is None, f"the store has exited: see {self.log.name}"
        client = http.client.HTTPConnection(
            "127.0.0.1", self.ports["filer.port"], timeout=PATIENCE_S
        )
        with contextlib.closing(client), contextlib.suppress(ConnectionError):
            client.request("POST", f"/buckets/{BUCKET}/")
            return client.getresponse().status in (201, 409)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def put(self, key, content):
        client = http.client.HTTPConnection("127.0.0.1", self.ports["filer.port"])
        with contextlib.closing(client):
            client.request("PUT", f"/buckets/{BUCKET}/{key}", content)
            assert client.getresponse().status == 201

    def objects(self, prefix):
        """By path under `prefix`, read without S3."""

        def fetch(path):
            client = http.client.HTTPConnection("127.0.0.1", self.ports["filer.port"])
            with contextlib.closing(client):
                client.request("GET", path, headers={"Accept": "application/json"})
                return client.getresponse().read()

        def walk(folder):
            for entry in json.loads(fetch(f"{folder}/?limit=10000") or "{}").get("Entries") or []:
                path, is_folder = entry["FullPath"], entry["Mode"] >> 31
                yield from walk(path) if is_folder else [(path, fetch(path))]

        root = f"/buckets/{BUCKET}/{prefix}"
        return {path.removeprefix(f"{root}/"): content for path, content in walk(root)}

    def assert_has_copy(self, prefix, *outputs):
        """Each segment is there whole, and nothing else. Returns the share that was sent twice."""
        local = {str(it.relative_to(out)): it for out in outputs for it in out.rglob("*.seg")}
        local = {name: path.read_bytes() for name, path in local.items()}
        lengths, objects = {}, self.objects(prefix)
        for key, content in sorted(objects.items()):
            name, _, piece = re.sub("-[0-9a-f]{8}/", "/", key).partition(".pieces/")
            start = int(piece.partition("-")[2] or 0)
            assert content == local[name][start : start + len(content)], key
            if start <= lengths.get(name, 0):
                lengths[name] = start + len(content)
        assert lengths == {name: len(content) for name, content in local.items()}
        return sum(map(len, objects.values())) / sum(lengths.values()) - 1


class Relay:
    """Past its `allowance` of uploads, it passes on only the start of the next."""

    def __init__(self, port, allowance=1 << 30):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.env = environment(self.listener.getsockname()[1])
        self.requests, self.allowance, self.has_stalled = [], allowance, threading.Event()
        threading.Thread(target=self.serve, args=(port,), daemon=True).start()

    def serve(self, port):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection(("127.0.0.1", port))
                for ends in [(client, server), (server, client)]:
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, sink):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                if request := re.match(rb"(GET|PUT) (\S+) HTTP", data):
                    self.requests.append(request[0].decode())
                    self.allowance -= request[1] == b"PUT"
                if self.allowance >= 0:
                    sink.sendall(data)
                elif request:
                    sink.sendall(data[:-1])
                    self.has_stalled.set()
            sink.shutdown(socket.SHUT_RDWR)
