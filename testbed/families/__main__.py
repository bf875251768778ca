"""Runs every family's cases, and rewrites the table in docs/support.md."""

import sys

from testbed.families import table

verdicts = table.measure(table.trials())
faults = [f"{gpu}: {text}" for (_, gpu), text in verdicts.items() if "FAULT" in text]
if faults:
    sys.exit("\n".join(faults))
table.publish(verdicts)
