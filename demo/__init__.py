"""The embedded demo: a procedural cartoon world, and a small Wan model trained on it."""
