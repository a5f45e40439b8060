import subprocess
import sys
from pathlib import Path

import pytest

from support.data import downloaded

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(path):
    assert subprocess.check_output([sys.executable, path, downloaded()]).strip()
