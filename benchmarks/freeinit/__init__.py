"""The effect and the cost of FreeInit."""
