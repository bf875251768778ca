"""Downloads and builds what the tests need, and runs them in a sandbox."""
