"""A run's settings: their types, and how they are read from a file and the command line."""

from paceline.config.load import load_config
from paceline.config.schema import Config

__all__ = ["Config", "load_config"]
