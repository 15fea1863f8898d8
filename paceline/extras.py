"""Finds out whether an optional package is installed."""

import importlib.util

from paceline.errors import PacelineError


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require_installed(package: str, key: str) -> None:
    if not is_installed(package):
        raise PacelineError(
            f"{key}={package}, but it is not installed: in the checkout, "
            f"run pip install '.[{package}]'"
        )


def require_extra(extra: str, user: str) -> None:
    """Raises unless the package of the extra's name is installed. `user` is what needs it."""
    if not is_installed(extra.replace("-", "_")):
        raise PacelineError(
            f"{user} needs {extra}, which is not installed: in the checkout, "
            f"run pip install '.[{extra}]'"
        )
