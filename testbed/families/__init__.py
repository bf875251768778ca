"""Today's large models under the simulated engines.

vLLM builds its own model classes on torch's meta device, for a GPU that is not there.
So the caches' specs, layouts and block sizes are those that users get. Checksums
stand in for the numbers in them.
"""
