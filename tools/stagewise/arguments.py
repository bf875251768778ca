"""Types of arguments that several commands take."""

import argparse


def positive(text: str) -> float:
    """A number above zero."""
    if not 0 < (value := float(text)) < 1e6:
        raise argparse.ArgumentTypeError("it must be above 0 and below a million")
    return value
