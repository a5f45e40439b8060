"""The few calls to GitHub's REST API that the bot makes."""

import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

CHECK = "echoic/ci"


class GitHub:
    def __init__(self) -> None:
        self._api, self._token = os.environ["GITHUB_API_URL"], os.environ["GITHUB_TOKEN"]
        self._repository = os.environ["GITHUB_REPOSITORY"]
        self.run_id = int(os.environ["GITHUB_RUN_ID"])
        self.run_url = (
            f"{os.environ['GITHUB_SERVER_URL']}/{self._repository}/actions/runs/{self.run_id}"
        )

    def get(self, path: str, repository: str | None = None) -> Any:
        return self._call(self._url(path, repository))[0]

    def every(self, path: str, key: str | None = None) -> Iterator[Any]:
        """The items of all pages. Some lists lie under a `key`."""
        url: str | None = self._url(f"{path}{'&' if '?' in path else '?'}per_page=100")
        while url:
            page, url = self._call(url)
            yield from page[key] if key else page

    def post(self, path: str, **fields: Any) -> None:
        self._call(self._url(path), json.dumps(fields).encode())

    def can_write(self, login: str) -> bool:
        path = f"collaborators/{quote(login)}/permission"
        try:  # The role `maintain` is reported as `write`.
            return self.get(path)["permission"] in ("admin", "write")
        except urllib.error.HTTPError as error:
            if error.code == 404:
                return False
            raise

    def set_check(self, commit: str, state: str, text: str, url: str | None = None) -> None:
        # A description has at most 140 characters, and none of four bytes.
        text = re.sub("[^\x20-\ud7ff\ue000-\uffff]", " ", text)[:140]
        fields = {"context": CHECK, "description": text, "target_url": url or self.run_url}
        self.post(f"statuses/{commit}", state=state, **fields)

    def owns_check(self, commit: str) -> bool:
        """Whether this run was the last to set it."""
        own = (s for s in self.every(f"commits/{commit}/statuses") if s["context"] == CHECK)
        return bool(next(own, {}).get("target_url") == self.run_url)

    def cancel_earlier_runs(self, title: str) -> int:
        path = "actions/workflows/bot.yml/runs?status="
        earlier = {
            run["id"]
            for status in ("requested", "pending", "waiting", "queued", "in_progress")
            for run in self.every(path + status, "workflow_runs")
            if run["display_title"] == title and run["id"] < self.run_id
        }
        cancelled = 0
        for number in sorted(earlier):
            try:
                self.post(f"actions/runs/{number}/cancel")
                cancelled += 1
            except urllib.error.HTTPError as error:
                if error.code != 409:  # It has ended since.
                    raise
        return cancelled

    def _url(self, path: str, repository: str | None = None) -> str:
        return f"{self._api}/repos/{repository or self._repository}/{path}"

    def _call(self, url: str, data: bytes | None = None) -> tuple[Any, str | None]:
        headers = {
            "Accept": "application/vnd.github+json",
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/json",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        with urllib.request.urlopen(
            urllib.request.Request(url, data, headers), timeout=60
        ) as reply:
            following = re.search(r'<([^>]+)>; rel="next"', reply.headers.get("Link", ""))
            return json.loads(reply.read() or "null"), following[1] if following else None
