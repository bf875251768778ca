"""`make test-gpu`: real engines on a real GPU. docs/gpu.md describes it."""
