"""What the Makefile's targets for maintainers do."""
