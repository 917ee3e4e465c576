"""FreeInit: frequency filters, and the loop that refines a sampler's initial noise."""
