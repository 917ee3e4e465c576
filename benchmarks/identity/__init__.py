"""Identity error and motion on the demo model, scored against the world's exact labels."""
