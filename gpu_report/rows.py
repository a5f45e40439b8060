"""How a worker hands in its results: row by row, so that a deadline loses none."""

import json
import os

ROWS_VARIABLE = "ECHOIC_REPORT_ROWS"


def add_row(table: str, columns: dict[str, object]) -> None:
    """A worker that is run by hand prints it."""
    with open(os.environ.get(ROWS_VARIABLE, "/dev/stdout"), "a") as file:
        file.write(json.dumps({"table": table} | columns) + "\n")
