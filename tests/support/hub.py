"""A mirror of the Hub on the loopback interface."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote


class Mirror(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models = {}
        """Each name's files, with their bytes."""
        self.claimed_sizes, self.lists = {}, True
        self.requests, self.downloads = [], []

    def add(self, name, folder):
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.models[name] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(path := unquote(self.path))
        data = None
        if found := re.fullmatch(r"/(.+)/resolve/\w+/(.+)", path):
            data = self.server.models.get(found[1], {}).get(found[2])
            self.server.downloads += [found[2]] * (self.command == "GET")
        elif (found := re.match(r"/api/models/(.+)/tree/", path)) and self.server.lists:
            sizes = {name: len(own) for name, own in self.server.models.get(found[1], {}).items()}
            sizes |= self.server.claimed_sizes
            entries = [{"type": "file", "path": n, "size": sizes[n], "oid": "0"} for n in sizes]
            data = json.dumps(entries).encode()
        self.send_response(404 if data is None else 200)
        self.send_header("Content-Length", len(data := data or b""))
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def mirror(monkeypatch, cache):
    """Commands that start meanwhile use it."""
    with Mirror() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.shutdown()
