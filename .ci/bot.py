"""Obeys `/bot` comments on pull requests. The workflows run it only from the default branch.

`bot.py command` reads the comment from the event's file, `bot.py report` ends a run, and
`bot.py post-merge` plans one for a push.
"""

import argparse
import json
import os
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from github import GitHub, GitHubError
from stages import STAGES, Parser, Stage, UsageError, add_selection_flags, is_full, select

_GREEN = re.compile(r"<!-- green ([0-9a-f]{40}) (\S+) -->")
_SKIP = re.compile(r"/bot +skip +--comment[=\s](.*)", re.DOTALL)
_OUTCOMES = {"success": "passed", "failure": "**failed**", "timed_out": "**timed out**"}
_HOSTED_RUNNER = "ubuntu-24.04"


def make_parsers() -> tuple[Parser, list[argparse.ArgumentParser]]:
    parser = Parser(prog="/bot", add_help=False, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, description=text, add_help=False, allow_abbrev=False)

    add_selection_flags(add("run", "Cancel earlier runs, and start the chosen stages."))
    add("kill", "Cancel all runs.")
    add("skip", "Pass this commit untested.").add_argument(
        "--comment", required=True, nargs=1, metavar="REASON"
    )
    add("reuse-pipeline", "Pass this commit on the last full green run.")
    return parser, list(commands.choices.values())


def quoted(text: str) -> str:
    """As a block of code, in which nothing is a link, a mention or a mark of the bot's."""
    return "\n\n" + "".join(f"    {line}\n" for line in text[:4000].splitlines())


def split_by_hardware(stages: list[Stage]) -> tuple[list[Stage], list[str]]:
    """A job for a runner that does not exist would wait for a day."""
    present = ["CPU", *os.environ.get("GPU_RUNNERS", "").replace(",", " ").split()]
    missing = [stage.name for stage in stages if stage.runner not in present]
    return [stage for stage in stages if stage.name not in missing], missing


def write_plan(commit: str, stages: list[Stage], **more: Any) -> None:
    jobs = [
        {"stage": s.name, "runner": _HOSTED_RUNNER if s.runner == "CPU" else s.runner}
        for s in stages
    ]
    with open(os.environ["GITHUB_OUTPUT"], "a") as file:
        print(f"plan={json.dumps({'commit': commit, 'jobs': jobs, **more})}", file=file)


class Bot:
    def __init__(self, event: dict[str, Any]) -> None:
        self._github = GitHub()
        self._comment, self._number = event["comment"], event["issue"]["number"]

    def obey(self) -> None:
        text = self._comment["body"].strip()
        if text.split()[:1] != ["/bot"]:
            return
        try:
            if self._github.can_write(self._comment["user"]["login"]):
                self._dispatch(_split(text))
            else:
                self._say("Only people with write access can command the bot.")
        except UsageError as error:
            self._say("Nothing was done. See `/bot --help`." + quoted(str(error)))
        except GitHubError as error:  # A pull request does not show the jobs that a comment starts.
            self._say(f"[The command]({self._github.run_url}) has failed." + quoted(str(error)))
            raise

    def report(self, plan: dict[str, Any]) -> None:
        """If GitHub keeps failing, it still tries to end the pending check, and to say so."""
        github = self._github
        try:
            text = self._conclude(plan)
        except GitHubError as error:
            with suppress(GitHubError):
                if plan["full"] and github.owns_check(plan["commit"]):
                    github.set_check(plan["commit"], "error", "The run could not be reported")
            self._say(f"[The run]({github.run_url}) could not be reported." + quoted(str(error)))
            raise
        self._say(text)

    def _conclude(self, plan: dict[str, Any]) -> str:
        """Sets the commit's check. Returns the reply."""
        github, commit = self._github, plan["commit"]
        jobs = github.every(f"actions/runs/{github.run_id}/jobs", "jobs")
        ends = {job["name"].rpartition(" / ")[2]: job["conclusion"] for job in jobs}
        outcomes = {job["stage"]: ends.get(job["stage"]) for job in plan["jobs"]}
        passed = all(outcome == "success" for outcome in outcomes.values())
        failed = not {"failure", "timed_out"}.isdisjoint(outcomes.values())
        verdict = "passed" if passed else "failed" if failed else "was cancelled"
        if plan["full"] and github.owns_check(commit):
            state = "success" if passed else "failure" if failed else "error"
            github.set_check(commit, state, f"The run {verdict}{_not_run(plan['missing'])}")
        lines = [
            f"- {name}: {_OUTCOMES.get(str(end), 'cancelled')}" for name, end in outcomes.items()
        ]
        lines += [f"- {name}: not run, for lack of its hardware" for name in plan["missing"]]
        mark = f"<!-- green {commit} {github.run_url} -->\n" * (passed and plan["full"])
        return f"{mark}[The run]({github.run_url}) of {commit} {verdict}.\n\n" + "\n".join(lines)

    def _dispatch(self, words: list[str]) -> None:
        parser, commands = make_parsers()
        if words in ([], ["help"]) or {"-h", "--help"}.intersection(words):
            listed = "".join(f"\n{s.name:14}{s.runner:14}{s.when}" for s in STAGES)
            self._say("Usage:" + quoted("\n".join(c.format_help() for c in commands) + listed))
        else:
            flags = parser.parse_args(words)
            getattr(self, "_" + flags.command.replace("-", "_"))(flags)

    def _run(self, flags: argparse.Namespace) -> None:
        stages, missing = split_by_hardware(select(flags))
        if not stages:
            raise UsageError(f"there is no runner for {', '.join(missing)}")
        commit, full = self._seen_commit(), is_full(flags)
        self._cancel()
        # First, because only a run with a plan reports, and so ends a pending check.
        write_plan(
            commit, stages, full=full, missing=missing, fail_fast=not flags.disable_fail_fast
        )
        if full:
            self._github.set_check(commit, "pending", "Running")
        self._say(
            f"[A run]({self._github.run_url}) of {commit} has started: "
            f"{', '.join(stage.name for stage in stages)}{_not_run(missing)}."
            + " It is partial, and leaves the commit's check as it is."
            * (not full)
        )

    def _kill(self, flags: argparse.Namespace) -> None:
        self._say(f"Runs cancelled: {self._cancel()}.")

    def _skip(self, flags: argparse.Namespace) -> None:
        if not (reason := " ".join(flags.comment).strip()):
            raise UsageError("the reason is empty")
        commit = self._seen_commit()
        self._cancel()
        self._github.set_check(commit, "success", f"Skipped: {reason}", self._comment["html_url"])
        self._say(f"{commit} passes untested. The reason:{quoted(reason)}")

    def _reuse_pipeline(self, flags: argparse.Namespace) -> None:
        commit = self._seen_commit()
        greens = list(filter(None, map(_GREEN.match, self._github.own_comments(self._number))))
        if not greens:
            raise UsageError("this pull request has no full green run to reuse")
        tested, url = greens[-1].groups()
        self._cancel()
        self._github.set_check(commit, "success", f"Reuses the run of {tested[:12]}", url)
        self._say(f"{commit} passes on [the run]({url}) of {tested}.")

    def _seen_commit(self) -> str:
        """The head, if it was pushed before the comment. Its own date is its author's to choose."""
        pull = self._github.get(f"pulls/{self._number}")
        head = pull["head"]
        if pull["state"] != "open" or head["repo"] is None:
            raise UsageError("the pull request is closed, or its repository is gone")
        path = f"activity?per_page=1&ref={quote('refs/heads/' + head['ref'], safe='')}"
        for push in self._github.get(path, head["repo"]["full_name"]):
            if push["after"] == head["sha"] and push["timestamp"] < self._comment["created_at"]:
                return str(head["sha"])
        raise UsageError("the branch may have changed since the comment; look again, and repeat it")

    def _cancel(self) -> int:
        return self._github.cancel_earlier_runs(f"/bot on pull request {self._number}")

    def _say(self, text: str) -> None:
        self._github.comment(self._number, text)


def _split(text: str) -> list[str]:
    """The first line's words, as `.ci/run` would get them. A reason is prose, and is not split."""
    text = re.sub("[“”]", '"', text)
    if skip := _SKIP.match(text):
        reason = re.sub(r"""^(["'])((?:(?!\1).)*)\1$""", r"\2", " ".join(skip[1].split()))
        return ["skip", f"--comment={reason}"]
    try:
        return shlex.split(text.partition("\n")[0])[1:]
    except ValueError as error:
        raise UsageError(str(error)) from None


def _not_run(names: list[str]) -> str:
    return f"; not run: {', '.join(names)}" * bool(names)


def main(action: str) -> None:
    if action == "post-merge":
        stages, missing = split_by_hardware(STAGES)
        write_plan(os.environ["GITHUB_SHA"], stages, fail_fast=False)
        for name in missing:
            print(f"::warning::{name} is not run, for lack of its hardware")
        return
    bot = Bot(json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes()))
    if action == "report":
        bot.report(json.loads(os.environ["PLAN"]))
    else:
        bot.obey()


if __name__ == "__main__":
    main(sys.argv[1])
