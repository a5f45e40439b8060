"""The programs that the phases run. Each can be run by hand, with `python -m`."""
