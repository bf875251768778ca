"""All that only vLLM 0.10.2 needs."""
