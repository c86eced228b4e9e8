"""A Hub of one repository, on loopback, that counts what it sends."""

import hashlib
import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from twin import in_a_fork

from fitcheck.measure.null import hollow_model
from fitcheck.spec.job import Job

COMMIT = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer(with_body=False)

    def do_GET(self):
        self._answer(with_body=True)

    def _answer(self, with_body):
        path, folder = self.path.partition("?")[0], self.server.folder
        file = folder / path.rpartition("/")[2]
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        if "/tree/" in path:
            body = json.dumps(
                [
                    {"type": "file", "path": it.name, "size": it.stat().st_size, "oid": _tag(it)}
                    for it in folder.iterdir()
                ]
            ).encode()
        elif path.startswith("/api/models/someone"):
            body = json.dumps(
                {"id": "someone/model", "sha": COMMIT, "siblings": [{"rfilename": it.name} for it in folder.iterdir()]}
            ).encode()
        elif "/resolve/" in path and file.is_file():
            size, part = file.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, length = (int(part[1]), int(part[2]) + 1 - int(part[1])) if part else (0, size)
            status, headers = 206 if part else 200, headers | {"ETag": _tag(file), "Content-Length": length}
            with file.open("rb") as content:
                content.seek(start)
                body = content.read(length) if with_body else b""
        else:
            status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if with_body:
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _tag(file):
    return hashlib.sha1(file.name.encode()).hexdigest()


@contextmanager
def serving(model, folder):
    def save():
        with hollow_model(model, Job.of()) as hollow:
            shutil.copytree(hollow.location, folder)
        (folder / "config.json").write_text(json.dumps(model.config))

    in_a_fork(save)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.bytes_sent, server.url = folder, 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
