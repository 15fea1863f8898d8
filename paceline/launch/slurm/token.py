"""The token of a user's jobs, for one who has set up no credentials."""

import os
import secrets
from pathlib import Path

from paceline.errors import PacelineError
from paceline.net.auth import Credentials, is_insecure


def token_file() -> Path | None:
    """Returns where a job with no token in its environment finds one, or None if it needs none."""
    credentials = Credentials.from_environment()
    if given := os.environ.get("PACELINE_TOKEN_FILE"):
        return Path(given).absolute()
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "paceline", "token")
    if credentials.token:
        return path
    if credentials.tls or is_insecure():
        return None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_urlsafe() + "\n")
    except OSError as error:
        if not path.is_file():
            raise PacelineError(f"cannot write a token to {path}: {error.strerror}") from None
    return path
