"""What `stagewise check` does: reads manifests and model configurations."""
