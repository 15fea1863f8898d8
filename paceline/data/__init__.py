"""Reads prompts from files and hub data sets. docs/data.md describes what is accepted."""

from paceline.data.columns import Row
from paceline.data.rows import Rows, each_row, read_rows

__all__ = ["Row", "Rows", "each_row", "read_rows"]
