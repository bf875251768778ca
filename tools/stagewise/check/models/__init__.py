"""What a model's configuration says about the layouts that can serve it."""
