"""Detects, segments, tracks and identifies subjects."""
