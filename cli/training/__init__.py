"""Adapter training. Data flows from `videos` through `cache` and `dataset` to `trainer`."""
