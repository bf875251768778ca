"""`make test-gpu`: real engines on a real GPU. docs/gpu.md describes it."""

# Set if all the workers of an engine are to use the first GPU.
ONE_GPU = "STAGEWISE_TESTBED_ONE_GPU"
