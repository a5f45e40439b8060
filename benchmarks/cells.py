"""What every engine is timed on, and the protocol of a worker process."""

import json
import subprocess
import sys

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
SHALLOW, OUTPUT_TOKENS = 8, 64
# The prompt length, the streams, and whether decoding is what is timed.
CELLS = {
    "prefill, 512 tokens": (512, 1, False),
    "prefill, 2,048 tokens": (2048, 1, False),
    "decode, one stream": (SHALLOW, 1, True),
    "decode at depth 2,048": (2048, 1, True),
    "decode, 16 streams": (SHALLOW, 16, True),
}


def serve(run_round):
    """In a worker: prints one round's results for each line that it reads."""
    for _ in sys.stdin:
        print(json.dumps(run_round()), flush=True)


class Worker:
    """An engine in a process of its own, which stays loaded and idle between rounds."""

    def __init__(self, engine, setting, command, env=None):
        self.engine, self.setting = engine, setting
        self._command, self._env, self._process = [str(part) for part in command], env, None

    def run_round(self):
        self._process = self._process or subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=self._env
        )
        print(file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        raise RuntimeError(f"{self.engine} ({self.setting}) has failed")

    def close(self):
        if self._process:
            self._process.communicate()
            self._process = None
