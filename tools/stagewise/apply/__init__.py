"""What `stagewise apply` does. It needs only the standard library."""
