"""The store's objects, and InfiniStore in its guest."""
