"""Servers on loopback for the tests and benchmarks of remote data.

S3 is served by rclone, behind a relay that logs, delays or fails its requests. The web server does
the same for plain HTTP, and also answers the few requests with which the Hub's client reads a
dataset.
"""

import hashlib
import itertools
import json
import os
import re
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

KEY, SECRET = "test-key-id", "test-secret-5c1f"
_REQUEST_LINE = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP/1")
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class Traffic:
    """What a server has been asked, and how it is to misbehave.

    `fault` is called with each request's method and path. It returns None, an HTTP status, "drop"
    for no reply, or for the web server also "short", "stall" or "flip".
    """

    daemon_threads = True
    request_queue_size = 128
    delay = 0
    fault = None
    sent_bytes = 0

    def reset(self):
        self.requests = []
        self.fault = None
        self.sent_bytes = 0

    def receive(self, method, path):
        self.requests.append((method, unquote(path)))
        time.sleep(self.delay)
        return self.fault(method, unquote(path)) if self.fault else None

    def fetched(self):
        """The paths of the files that were read, with repeats."""
        paths = (path for method, path in self.requests if method == "GET")
        return [path.partition("?")[0] for path in paths if "list-type" not in path]

    def handle_error(self, request, address):
        pass  # clients hang up, as they should

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_address[1]}"


@contextmanager
def _serving(server):
    server.reset()
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


class Bucket(NamedTuple):
    url: str
    folder: Path
    options: dict
    server: "Relay"

    @property
    def flags(self):
        return [f"--storage-option={name}={value}" for name, value in self.options.items()]


class Relay(Traffic, socketserver.ThreadingTCPServer):
    def __init__(self, root, port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.root, self.port, self._numbers = root, port, itertools.count()

    @property
    def options(self):
        return {"key": KEY, "secret": SECRET, "endpoint_url": self.url}

    def new_bucket(self):
        self.reset()
        (folder := self.root / f"bucket-{next(self._numbers)}").mkdir()
        return Bucket(f"s3://{folder.name}", folder, self.options, self)


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._reply, args=[upstream], daemon=True)
            replies.start()
            with suppress(OSError):
                while (data := self.request.recv(1 << 20)) and self._is_allowed(data):
                    upstream.sendall(data)
            with suppress(OSError):
                upstream.shutdown(socket.SHUT_RDWR)
            replies.join()

    def _is_allowed(self, data):
        line = _REQUEST_LINE.match(data)
        fault = line and self.server.receive(line[1].decode(), line[2].decode())
        if isinstance(fault, int):
            head = b"HTTP/1.1 %d No\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
            self.request.sendall(head % (fault, len(_SLOW_DOWN)) + _SLOW_DOWN)
        return not fault

    def _reply(self, upstream):
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while count := upstream.recv_into(buffer):
                self.server.sent_bytes += count
                self.request.sendall(buffer[:count])
            self.request.shutdown(socket.SHUT_RD)


@contextmanager
def s3_server(root, *flags):
    """Serve each folder in `root` as a bucket."""
    log = root.with_suffix(".log")
    command = ["rclone", "serve", "s3", root, "--addr", "127.0.0.1:0", "--config", os.devnull]
    command += ["--auth-key", f"{KEY},{SECRET}", "--dir-cache-time", "1ms", *flags]
    # Listings must show files that a test has just written. With 0s, rclone would spin.
    with open(log, "w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            while not (started := re.search(r"127\.0\.0\.1:(\d+)", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.02)
            with _serving(Relay(root, int(started[1]))) as relay:
                yield relay
        finally:
            process.kill()


class Site(Traffic, ThreadingHTTPServer):
    serves_ranges = True


class _Pages(SimpleHTTPRequestHandler):
    disable_nagle_algorithm = True

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        fault = self.server.receive(self.command, self.path)
        path = Path(self.translate_path(self.path))
        if fault in ("drop", "stall"):
            time.sleep(0.5 * (fault == "stall"))
        elif isinstance(fault, int):
            self._send(fault, b"", {"Retry-After": "0"})
        elif self.path.startswith(("/api/", "/datasets/")):
            self._answer_as_the_hub()
        elif path.is_file():
            self._send_file(path.read_bytes(), fault)
        elif page := self.send_head():
            with page:
                self.wfile.write(page.read() if self.command == "GET" else b"")

    def _send_file(self, data, fault):
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted := self.server.serves_ranges and wanted:
            data = data[int(wanted[1]) : int(wanted[2] or len(data)) + 1]
        if fault == "flip":
            data = bytes([data[0] ^ 1]) + data[1:]
        self._send(206 if wanted else 200, data, headers, is_short=fault == "short")

    def _send(self, status, data, headers, is_short=False):
        self.send_response(status)
        headers = {"Content-Type": "application/octet-stream", **headers}
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent_bytes += len(data)
            self.wfile.write(data[: len(data) // 2] if is_short else data)

    def _answer_as_the_hub(self):
        """Serve the folder NAME as the dataset lab/NAME, with paged listings and redirects."""
        address = urlsplit(self.path)
        pattern = r"(?:/api)?/datasets/lab/([^/]+)(?:/(\w+)/main/?(.*))?"
        name, action, inner = re.fullmatch(pattern, unquote(address.path)).groups()
        root, query = self.server.folder / name, parse_qs(address.query)
        if not root.is_dir() or (action == "tree" and not (root / inner).is_dir()):
            code = "EntryNotFound" if root.is_dir() else "RepoNotFound"
            self._send(404, b"{}", {"X-Error-Code": code})
        elif action == "resolve":
            self._send(302, b"", {"Location": f"{self.server.url}/{name}/{inner}?signature=1"})
        elif action == "tree":
            is_recursive = query.get("recursive", [""])[0].lower() == "true"
            paths = sorted((root / inner).glob("**/*" if is_recursive else "*"))
            start = int(query.get("cursor", [0])[0])
            entries = [
                {
                    "type": "file" if path.is_file() else "directory",
                    "path": path.relative_to(root).as_posix(),
                    "size": path.stat().st_size,
                    "oid": hashlib.sha1(path.read_bytes() if path.is_file() else b"").hexdigest(),
                }
                for path in paths[start : start + 3]
            ]
            following = (
                f"{self.server.url}{address.path}?recursive={is_recursive}&cursor={start + 3}"
            )
            link = {"Link": f'<{following}>; rel="next"'} if paths[start + 3 :] else {}
            self._send(200, json.dumps(entries).encode(), link)
        else:
            self._send(200, json.dumps({"id": f"lab/{name}"}).encode(), {})


def web_server(folder):
    folder.mkdir()
    server = Site(("127.0.0.1", 0), _Pages)
    server.folder = folder
    return _serving(server)
