"""The part of GitHub's REST API that the bot uses, with its documented limits."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

REPOSITORY, FORK, PULL = "project/echoic", "fork/echoic", 7


class RefusedError(Exception):
    pass


class Fault(NamedTuple):
    status: int | None
    """None: no answer comes."""
    done: bool = False
    """The call takes effect all the same."""
    headers: tuple = ()


class MockGitHub:
    def __init__(self):
        self.permissions = {"maintainer": "write", "reader": "read"}
        self.comments, self.statuses, self.runs, self.jobs = [], {}, {}, []
        self.state, self.refused = "open", None
        self.fault = lambda method, path: None
        self.push("a" * 40, "2026-01-01T10:00:00Z")

    def push(self, commit, moment):
        self.activity = {"after": commit, "timestamp": moment, "ref": "refs/heads/a/b#c"}

    def get(self, path, query):
        if path == self.refused:
            raise RefusedError(404)
        if path == f"/repos/{FORK}/activity":
            return [self.activity] * (query["ref"] == self.activity["ref"])
        path = path.removeprefix(f"/repos/{REPOSITORY}/")
        if found := re.fullmatch("collaborators/(.+)/permission", path):
            if found[1] not in self.permissions:
                raise RefusedError(404)
            return {"permission": self.permissions[found[1]]}
        if found := re.fullmatch("commits/(.+)/statuses", path):
            return self.statuses.get(found[1], [])[::-1]
        if re.fullmatch(r"actions/runs/\d+/jobs", path):
            return {"jobs": self.jobs}
        head = {"sha": self.activity["after"], "ref": "a/b#c", "repo": {"full_name": FORK}}
        runs = [run for run in self.runs.values() if run["status"] == query.get("status")]
        return {
            f"pulls/{PULL}": {"state": self.state, "head": head},
            f"issues/{PULL}/comments": self.comments,
            "actions/workflows/bot.yml/runs": {"workflow_runs": runs},
        }[path]

    def post(self, path, body):
        path = path.removeprefix(f"/repos/{REPOSITORY}/")
        if found := re.fullmatch("statuses/([0-9a-f]{40})", path):
            text = body["description"]
            known = body["state"] in ("error", "failure", "pending", "success")
            if not known or len(text) > 140 or max(text) > "\uffff":
                raise RefusedError(422)
            self.statuses.setdefault(found[1], []).append(body)
        elif found := re.fullmatch(r"actions/runs/(\d+)/cancel", path):
            run = self.runs[int(found[1])]
            if run.get("ends_now"):
                raise RefusedError(409)
            run |= {"status": "completed", "conclusion": "cancelled"}
            return 202
        elif path != f"issues/{PULL}/comments" or len(body["body"]) > 65_536:
            raise RefusedError(422)
        else:
            self.comments.append(body | {"user": {"login": "github-actions[bot]"}})
        return 201


@contextmanager
def mock_github():
    github = MockGitHub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, headers = urlsplit(self.path), {}
            query = dict(parse_qsl(url.query))
            fault = github.fault(self.command, url.path)
            data = self.rfile.read(int(self.headers["Content-Length"] or 0))
            try:
                if fault and not fault.done:
                    raise RefusedError(fault.status)
                if self.headers["Authorization"] != "Bearer token":
                    raise RefusedError(401)
                if self.command == "POST":
                    status, reply = github.post(url.path, json.loads(data)), {}
                else:
                    status, reply = 200, github.get(url.path, query)
            except RefusedError as error:
                status, reply = error.args[0], {"message": "Refused"}
            if fault and fault.status is None:
                self.rfile.read()  # Until the bot gives up.
                return
            if fault:
                status, reply, headers = fault.status, {}, dict(fault.headers)
            if isinstance(reply, list):
                size, page = min(100, int(query.get("per_page", 30))), int(query.get("page", 1))
                if len(reply) > page * size:
                    following = f"{github.url}{url.path}?{urlencode(query | {'page': page + 1})}"
                    headers["Link"] = f'<{following}>; rel="next"'
                reply = reply[(page - 1) * size : page * size]
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        github.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield github
        server.shutdown()
