"""What `stagewise store` does: looks after the folder of a KV store."""
