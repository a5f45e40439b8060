"""The few calls to GitHub's REST API that the bot makes."""

import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from http.client import HTTPException
from typing import Any
from urllib.parse import quote
from uuid import uuid4

CHECK = "echoic/ci"
LOGIN = "github-actions[bot]"
TIMEOUT = 30
_PAUSES = (1, 4, 15, 40)
_LONGEST_PAUSE = 120


class GitHubError(Exception):
    """A call has failed for good. `status` is None if no answer came."""

    def __init__(self, url: str, error: Exception) -> None:
        self.status = error.code if isinstance(error, urllib.error.HTTPError) else None
        super().__init__(
            f"GitHub answered {self.status} to {url}"
            if self.status
            else f"GitHub did not answer {url}: {error}"
        )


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
        """For what does no harm if it is done twice."""
        self._call(self._url(path), json.dumps(fields).encode())

    def comment(self, number: int, text: str) -> None:
        """A post that seems to have failed may have arrived, so each has a mark to look for."""
        path, mark = f"issues/{number}/comments", f"<!-- {uuid4().hex} -->"

        def has_arrived() -> bool:
            return any(body.endswith(mark) for body in self.own_comments(number))

        self._call(self._url(path), json.dumps({"body": f"{text}\n\n{mark}"}).encode(), has_arrived)

    def own_comments(self, number: int) -> Iterator[str]:
        comments = self.every(f"issues/{number}/comments")
        return (c["body"] for c in comments if c["user"] and c["user"]["login"] == LOGIN)

    def can_write(self, login: str) -> bool:
        path = f"collaborators/{quote(login)}/permission"
        try:  # The role `maintain` is reported as `write`.
            return self.get(path)["permission"] in ("admin", "write")
        except GitHubError as error:
            if error.status == 404:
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
            except GitHubError as error:
                if error.status != 409:  # It has ended since.
                    raise
        return cancelled

    def _url(self, path: str, repository: str | None = None) -> str:
        return f"{self._api}/repos/{repository or self._repository}/{path}"

    def _call(
        self, url: str, data: bytes | None = None, is_done: Callable[[], bool] = lambda: False
    ) -> tuple[Any, str | None]:
        """The reply, and the address of its next page."""
        pauses = iter(_PAUSES)
        while True:
            try:
                return self._call_once(url, data)
            except (OSError, HTTPException, json.JSONDecodeError) as error:
                usual, least = next(pauses, None), _least_pause(error)
                if usual is None or least is None or least > _LONGEST_PAUSE:
                    raise GitHubError(url, error) from error
                time.sleep(max(usual, least))
            if is_done():
                return None, None

    def _call_once(self, url: str, data: bytes | None) -> tuple[Any, str | None]:
        headers = {
            "Accept": "application/vnd.github+json",
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/json",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        with urllib.request.urlopen(
            urllib.request.Request(url, data, headers), timeout=TIMEOUT
        ) as reply:
            following = re.search(r'<([^>]+)>; rel="next"', reply.headers.get("Link", ""))
            return json.loads(reply.read() or "null"), following[1] if following else None


def _least_pause(error: Exception) -> float | None:
    """The seconds that GitHub wants before another try. None if another would fail as well."""
    if not isinstance(error, urllib.error.HTTPError):
        return 0
    if error.code not in (403, 429) and error.code < 500:
        return None
    if (asked := error.headers.get("retry-after", "")).isdigit():
        return int(asked)
    if error.headers.get("x-ratelimit-remaining") == "0":
        return int(error.headers.get("x-ratelimit-reset", 0)) - time.time()
    return {403: None, 429: 60}.get(error.code, 0)
