"""The implementation of `temporal-id queue`."""
