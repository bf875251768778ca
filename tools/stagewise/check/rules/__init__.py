"""The faults that `stagewise check` looks for in manifests."""
