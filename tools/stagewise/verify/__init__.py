"""What `stagewise verify` does: proves live engines, their router or their store."""
