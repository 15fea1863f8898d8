"""Gives every process the same log format."""

import logging
import os
import sys
from pathlib import Path

FORMAT = "%(asctime)s %(levelname)s %(message)s"
PACKAGES = ("paceline", "refit", "rollout_svc", "trainer_svc")


def log_to_stderr() -> None:
    _attach(logging.StreamHandler())


def log_to_file(path: Path) -> None:
    """Adds `path`, unless the launcher has already pointed stderr at it."""
    if not (path.exists() and os.path.samestat(path.stat(), os.fstat(sys.stderr.fileno()))):
        _attach(logging.FileHandler(path, encoding="utf-8"))


def _attach(handler: logging.Handler) -> None:
    handler.setFormatter(logging.Formatter(FORMAT))
    for name in PACKAGES:
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
