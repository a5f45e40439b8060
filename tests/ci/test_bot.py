import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import bot
import github as api
import pytest
import yaml

from support.github import FORK, PULL, REPOSITORY, Fault, mock_github

A, B = "a" * 40, "b" * 40
WORKFLOWS = Path(__file__).parents[2] / ".github" / "workflows"
TITLE = yaml.safe_load((WORKFLOWS / "bot.yml").read_text())["run-name"]


@pytest.fixture
def github(monkeypatch, tmp_path):
    """`say` starts a run of the workflow with a comment, and `finish` ends one."""
    event, output = tmp_path / "event.json", tmp_path / "output"

    def say(text, login="maintainer"):
        number = len(mock.runs) + 1
        title = TITLE.replace("${{ github.event.issue.number }}", str(PULL))
        run = mock.runs[number] = {"id": number, "status": "in_progress", "display_title": title}
        comment = {"body": text, "user": {"login": login}, "html_url": "comment"}
        comment["created_at"] = "2026-01-01T12:00:00Z"
        mock.comments.append(comment)
        event.write_text(json.dumps({"comment": comment, "issue": {"number": PULL}}))
        output.write_text("")
        monkeypatch.setenv("GITHUB_RUN_ID", str(number))
        bot.main("command")
        run["plan"] = json.loads(output.read_text().removeprefix("plan=") or "null")
        run["status"] = "in_progress" if run["plan"] else "completed"
        return run

    def finish(run, **conclusions):
        names = [job["stage"] for job in run["plan"]["jobs"]]
        usual = run.get("conclusion", "success")
        mock.jobs = [
            {"name": f"stages / {n}", "conclusion": conclusions.get(n, usual)} for n in names
        ]
        monkeypatch.setenv("GITHUB_RUN_ID", str(run["id"]))
        monkeypatch.setenv("PLAN", json.dumps(run["plan"]))
        bot.main("report")
        run["status"] = "completed"

    with mock_github() as mock:
        for name, value in {
            "API_URL": mock.url,
            "SERVER_URL": mock.url,
            "TOKEN": "token",
            "REPOSITORY": REPOSITORY,
            "EVENT_PATH": event,
            "OUTPUT": output,
        }.items():
            monkeypatch.setenv(f"GITHUB_{name}", str(value))
        monkeypatch.setenv("GPU_RUNNERS", "H100_PCIe, 2xH100_PCIe")
        monkeypatch.setenv("no_proxy", "*")
        mock.say, mock.finish, mock.pauses = say, finish, []
        monkeypatch.setattr(api, "time", SimpleNamespace(sleep=mock.pauses.append, time=lambda: 0))
        mock.reply = lambda: mock.comments[-1]["body"]
        mock.states = lambda commit=A: [s["state"] for s in mock.statuses.get(commit, [])]
        yield mock


@pytest.mark.parametrize(("end", "state"), [("success", "success"), ("failure", "failure")])
def test_a_full_run_sets_the_check_and_names_what_did_not_run(github, end, state):
    run = github.say('/bot run --extra-stage "Ray, L40S" --disable-fail-fast\r\nThanks!')
    assert "has started" in github.reply()
    assert (run["plan"]["commit"], run["plan"]["fail_fast"]) == (A, False)
    assert {"stage": "2xH100_PCIe", "runner": "2xH100_PCIe"} in run["plan"]["jobs"]
    github.finish(run, Ray=end)
    assert github.states() == ["pending", state]
    assert "- CPU: passed" in github.reply()
    assert "- L40S: not run" in github.reply()
    assert "not run: L40S" in github.statuses[A][-1]["description"]


@pytest.mark.parametrize(
    "flags",
    [
        "--skip-test",
        "--stage-list “Lint, CPU”",
        "--stage-list 'Lint, CPU'",
        '--stage-list="Lint, CPU"',
        "--gpu-type 'H100_PCIe'",
        "--only-multi-gpu-test",
        "--disable-multi-gpu-test",
    ],
)
def test_a_partial_run_passes_nothing(github, flags):
    github.finish(github.say(f"/bot run {flags}"))
    assert "passed" in github.reply()
    github.say("/bot reuse-pipeline")
    assert "no full green run" in github.reply()
    assert github.statuses == {}


def test_a_run_cancels_the_earlier_ones_of_its_pull_request(github):
    first, other = github.say("/bot run"), github.say("/bot --help")
    other |= {"status": "queued", "display_title": f"{first['display_title']}0"}
    second = github.say("/bot run")
    github.finish(first)
    assert "was cancelled" in github.reply()
    assert (other["status"], github.states()) == ("queued", ["pending", "pending"])
    github.say("/bot kill")
    assert github.reply().startswith("Runs cancelled: 1.")
    github.finish(second)
    assert github.states()[-1] == "error"
    github.say("/bot run")["ends_now"] = True
    github.say("/bot kill")
    assert github.reply().startswith("Runs cancelled: 0.")


def test_skipping_outlasts_the_run_that_it_cancels(github):
    run = github.say("/bot run")
    github.say(f"/bot skip --comment it's only docs \U0001f600 $(id) @all {'x' * 200}")
    assert "\n    it's only docs \U0001f600 $(id) @all" in github.reply()
    github.finish(run)
    assert github.states() == ["pending", "success"]


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (' "Only docs"', "Only docs"),
        ("=“Only docs”", "Only docs"),
        (" a typo in --help", "a typo in --help"),
        (' fits a 27" screen', 'fits a 27" screen'),
        (' "a" is now "b"', '"a" is now "b"'),
        ("\r\nOnly\r\ndocs", "Only docs"),
    ],
)
def test_a_reason_is_the_rest_of_the_comment(github, given, reason):
    github.say(f"/bot skip --comment{given}")
    assert [status["description"] for status in github.statuses[A]] == [f"Skipped: {reason}"]


def test_a_refusal_by_github_gets_a_reply(github):
    github.refused = f"/repos/{FORK}/activity"  # As for a private fork.
    with pytest.raises(api.GitHubError):
        github.say("/bot run")
    assert re.search("(?s)has failed.*404.*/activity", github.reply())
    assert github.statuses == {}


def test_a_run_that_breaks_as_it_starts_leaves_no_check_pending(github, monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path))
    with pytest.raises(IsADirectoryError):
        github.say("/bot run")
    assert github.statuses == {}


@pytest.mark.parametrize(
    "fault", [Fault(502), Fault(502, done=True), Fault(None), Fault(None, done=True)], ids=str
)
def test_each_call_may_fail_once_and_no_reply_is_doubled(github, monkeypatch, fault):
    monkeypatch.setattr(api, "TIMEOUT", 0.2)
    failed = set()

    def fail_once(*call):
        return None if call in failed else failed.add(call) or fault

    github.fault = fail_once
    run = github.say("/bot run")
    failed.clear()
    github.finish(run)
    assert list(dict.fromkeys(github.states())) == ["pending", "success"]
    _, started, ended = (comment["body"] for comment in github.comments)
    assert "has started" in started
    assert "- CPU: passed" in ended


@pytest.mark.parametrize(
    ("fault", "pause"),
    [
        (Fault(403, headers=(("Retry-After", "17"),)), 17),
        (Fault(503, headers=(("Retry-After", "9"),)), 9),
        (Fault(403, headers=(("X-RateLimit-Remaining", "0"), ("X-RateLimit-Reset", "33"))), 33),
        (Fault(429), 60),
    ],
)
def test_it_waits_as_long_as_it_is_told_to(github, fault, pause):
    faults = iter([fault])
    github.fault = lambda *call: next(faults, None)
    assert github.say("/bot run")["plan"]
    assert github.pauses == [pause]


@pytest.mark.parametrize(("status", "words"), [(500, "answered 500"), (None, "did not answer")])
def test_a_lasting_failure_gets_a_reply_and_ends_the_check(github, monkeypatch, status, words):
    monkeypatch.setattr(api, "TIMEOUT", 0.2)
    run = github.say("/bot run")
    github.fault = lambda _, path: Fault(status) if "/jobs" in path or "/pulls" in path else None
    with pytest.raises(api.GitHubError):
        github.finish(run)
    assert github.states() == ["pending", "error"]
    assert words in github.reply()
    with pytest.raises(api.GitHubError):
        github.say("/bot run")
    assert words in github.reply()


def test_reuse_names_the_last_full_green_run(github):
    github.comments.append({"body": "From a deleted account", "user": None})
    github.comments += [{"body": "Hello", "user": {"login": "reader"}}] * 150
    for end in ("success", "success", "failure"):
        github.finish(github.say("/bot run"), CPU=end)
    forged = f"<!-- green {B} elsewhere -->"
    github.say(forged, "reader")
    github.say(f"/bot run {forged}")
    github.push(B, "2026-01-01T11:00:00Z")
    running = github.say("/bot run --skip-test")
    github.say("/bot reuse-pipeline")
    assert github.states(B) == ["success"]
    assert github.statuses[B][0]["target_url"].endswith("/runs/2")
    assert f"/runs/2) of {A}" in github.reply()
    assert running["conclusion"] == "cancelled"


@pytest.mark.parametrize("command", ["run", "skip --comment x", "reuse-pipeline"])
def test_only_writers_command_and_only_for_the_commit_that_they_saw(github, command):
    github.finish(github.say("/bot run"))
    github.statuses.clear()
    for login in ("reader", "stranger"):
        assert github.say(f"/bot {command}", login)["plan"] is None
        assert "write access" in github.reply()
    github.push(B, "2026-01-01T12:00:00Z")
    assert github.say(f"/bot {command}")["plan"] is None
    assert "changed since" in github.reply()
    assert github.statuses == {}


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("/bot", "reuse-pipeline"),
        ("/bot run --help", "--stage-list"),
        ("/bot --help run", "--stage-list"),
        ("/bot dance", "invalid choice"),
        ("/bot skip", "--comment"),
        ('/bot skip --comment " "', "reason is empty"),
        ('/bot run --stage-list "CPU', "quotation"),
        ("/bot run --stage-list $(id)", "no stage $(id)"),
        ("/bot run --gpu-type L40S", "no runner for L40S"),
        ("/bottle", "/bottle"),
    ],
)
def test_what_starts_and_cancels_nothing(github, text, reply):
    running = github.say("/bot run --skip-test")
    assert github.say(text)["plan"] is None
    assert reply in github.reply()
    assert (running["status"], github.statuses) == ("in_progress", {})


@pytest.mark.parametrize("path", sorted(WORKFLOWS.iterdir()), ids=lambda path: path.name)
def test_no_text_reaches_a_shell_and_no_other_code_has_a_token_that_writes(path):
    workflow = yaml.safe_load(path.read_text())
    assert not re.search("secrets|actions/cache", path.read_text())
    for job in workflow["jobs"].values():
        assert "timeout-minutes" in job or "uses" in job
        steps, rights = job.get("steps", []), job.get("permissions", workflow["permissions"])
        assert not any("${{" in step.get("run", "") for step in steps)
        if "write" in rights.values():
            checkout, script = steps
            assert "ref" not in checkout["with"]
            assert script["run"].startswith("python3 .ci/bot.py")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_workflows():
    subprocess.run(["actionlint", *WORKFLOWS.iterdir()], check=True, cwd=WORKFLOWS)
