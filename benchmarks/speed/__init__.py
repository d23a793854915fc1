"""Each speed beside its peer, in one run."""
