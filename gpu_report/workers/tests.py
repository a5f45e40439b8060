"""A pytest plugin that hands in each test's state as it changes. The last one counts."""

import os
import sys

import pytest

from gpu_report.rows import add_row

_IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ  # Their parent hears of every test too.


def _note(test: str, outcome: str, why: str = "") -> None:
    add_row("Tests", {"Test": test, "Outcome": outcome, "Why": why[:400]})


def pytest_collection_finish(session: pytest.Session) -> None:
    if os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
        for item in session.items:
            _note(item.nodeid, "not reached")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not _IS_WORKER and not report.passed:
        _note(report.nodeid, report.outcome, _why(report))


def pytest_runtest_logstart(nodeid: str) -> None:
    if not _IS_WORKER:
        _note(nodeid, "cut off")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if not _IS_WORKER and (report.when == "call" or not report.passed):
        _note(report.nodeid, report.outcome, _why(report))
        if report.when == "call" and (figures := dict(report.user_properties)):
            add_row("Figures", {"Test": report.nodeid.partition("::")[2]} | figures)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown() -> None:
    """After an illegal access every later test would fail too, so the worker is replaced."""
    torch = sys.modules.get("torch")
    if _IS_WORKER and torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def _why(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):  # A skip: the file, the line and the reason.
        return report.longrepr[2].removeprefix("Skipped: ")
    errors = [line[1:] for line in report.longreprtext.splitlines() if line.startswith("E ")]
    return " ".join(errors) or report.longreprtext
