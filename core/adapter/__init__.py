"""The trained part of Temporal-ID: the dual-stream encoder, the adapter and their losses."""
