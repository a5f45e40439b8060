"""A pytest plugin: `--stage NAME` runs one stage's tests, and checks that each test has a stage."""

import pytest
from stages import STAGES


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--stage", choices=[stage.name for stage in STAGES if stage.tests])


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--stage"):
        config.option.markexpr = ""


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
