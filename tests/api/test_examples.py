import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.data import downloaded

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], text=True)


def test_the_demo():
    assert run("demo.py", downloaded()).strip()


def test_retrieval():
    downloaded("sentence-transformers/all-MiniLM-L6-v2")
    downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")
    assert "Tides also act as a brake" in run("retrieval.py")


@pytest.mark.slow
def test_reinforcement():
    downloaded()
    first, *_, last = map(float, re.findall(r"reward (\S+)", run("reinforcement.py")))
    assert last > first + 0.3
