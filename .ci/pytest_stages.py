"""A pytest plugin: `--stage NAME` runs one stage's tests, and checks that each test has a stage.

A stage cannot pass by skipping all its tests, or without the GPU that it is for.
"""

import pytest
from stages import STAGES


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--stage", choices=[stage.name for stage in STAGES if stage.tests])


def pytest_configure(config: pytest.Config) -> None:
    if (name := config.getoption("--stage")) is None:
        return
    config.option.markexpr = ""
    if config.option.collectonly or hasattr(config, "workerinput"):
        return
    config.pluginmanager.register(_MustRun(name))
    if any(stage.name == name and stage.hardware != "CPU" for stage in STAGES):
        from echoic.backends.choice import has_gpu

        if not has_gpu():  # Most of its tests would pass in Triton's interpreter.
            raise pytest.UsageError(f"stage {name} is not run: PyTorch finds no GPU")


class _MustRun:
    def __init__(self, name: str) -> None:
        self._name, self._has_run = name, False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_run |= report.when == "call" and not report.skipped

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.OK and not self._has_run:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            print(f"\nerror: no test of stage {self._name} has run")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (name := config.getoption("--stage")) is None:
        return
    kept, others = [], []
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if not (homes := [stage.name for stage in STAGES if stage.has(markers)]):
            raise pytest.UsageError(f"{item.nodeid} belongs to no stage of .ci/stages.yaml")
        (kept if name in homes else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept
