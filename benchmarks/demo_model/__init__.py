"""Training and scoring for the demo model: `python -m benchmarks.demo_model`."""
