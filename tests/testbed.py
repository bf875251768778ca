"""`python -m tests.testbed` is another name for `python -m testbed`."""

import runpy

if __name__ == "__main__":
    runpy.run_module("testbed", run_name="__main__")
