"""What can be tried of the image without building it."""

import json
import re
import subprocess
import sys
from pathlib import Path

from support.server import command_server

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def words(instruction):
    return json.loads(re.search(rf"^{instruction} .*?(\[.*)", DOCKERFILE, re.MULTILINE)[1])


def test_its_command_fills_the_volume_and_its_health_check_tells(tiny, tmp_path):
    flags = [word.replace("/cache", str(tmp_path)) for word in words("ENTRYPOINT")[2:]]
    key = {"ECHOIC_API_KEY": "sesame"}
    with command_server(tiny, *flags, "--host", "127.0.0.1", env=key) as server:
        script = words("HEALTHCHECK")[2].replace("8000", str(server.port))
        assert subprocess.run([sys.executable, "-c", script]).returncode == 0
        refused = script.replace("/health", "/metrics")
        assert subprocess.run([sys.executable, "-c", refused]).returncode == 1
        assert any(tmp_path.iterdir())
