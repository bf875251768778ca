"""Runs `stagewise verify` for a test."""

import random
from typing import NamedTuple


class Said(NamedTuple):
    status: int
    # Each check's result, or else the error's code.
    results: str
    report: str


def run_verify(stagewise, *args):
    random.seed(0)
    status, report = stagewise("verify", *args)
    if "error" in report:
        return Said(status, report["error"]["code"], str(report))
    results = " ".join(check["result"] for check in report["checks"])
    return Said(status, results, str(report))
