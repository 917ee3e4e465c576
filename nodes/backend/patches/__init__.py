"""Patches that a MODEL or a guider carries: memory, adapter, FreeInit and boundary correction."""
