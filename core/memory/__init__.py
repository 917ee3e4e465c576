"""The Adaptive Temporal Memory Bank (Temporal-ID, section III-C)."""
