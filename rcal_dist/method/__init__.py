"""The mathematics. Arrays in, arrays out: no files, no ranks, no settings."""
