"""What `stagewise verify` does: proves a live prefill and decode pair."""
