"""Typed, documented, validated settings."""

from rcal_dist.config.load import load_config
from rcal_dist.config.run_config import Config

__all__ = ["Config", "load_config"]
