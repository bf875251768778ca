"""What the command outside the testbed tells the benchmarks inside it."""

# The folder that holds Mooncake and matplotlib.
PACKAGES_VARIABLE = "STAGEWISE_BENCH_PACKAGES"
# The folder that holds SmolLM2, or empty.
MODEL_VARIABLE = "STAGEWISE_BENCH_MODEL"
# Why InfiniStore cannot be run, or empty.
NO_GUEST_VARIABLE = "STAGEWISE_BENCH_NO_GUEST"
TMPFS = "/dev/shm"
