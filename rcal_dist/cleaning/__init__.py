"""`rcal clean`: a copy of a run's images without their errors.

`selection` says what becomes of each image, `splits` and `names` say where it goes, and one of `formats`
writes it. Only the index is held in memory, and the images pass through one at a time.
"""

from rcal_dist.cleaning.clean import Options, clean

__all__ = ["Options", "clean"]
