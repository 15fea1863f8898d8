"""Limits where a request's images may come from: by default, only the request itself."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from paceline.errors import first_line
from paceline.images import MAX_FILE_BYTES, ImageError, Source, is_inline

FETCH_SECONDS = 20


@dataclass(frozen=True)
class Allowed:
    """Names the folder and the hosts from which a request may take images."""

    folder: Path | None = None
    hosts: Collection[str] = ()

    def admit(self, source: Source) -> Source:
        """Returns a source that is safe to open, or raises. Blocks while it fetches a URL."""
        if is_inline(source):
            return source
        try:
            url = urlsplit(str(source))
            if url.scheme in ("http", "https"):
                return self._fetch(httpx.URL(str(source)))
            if self.folder and url.scheme in ("", "file"):
                root = self.folder.resolve()
                path = (root / (unquote(url.path) if url.scheme else str(source))).resolve()
                if path.is_relative_to(root):
                    return path
        except (ValueError, OSError, httpx.HTTPError, httpx.InvalidURL) as error:
            raise ImageError(f"cannot get an image: {first_line(error)[:300]}") from None
        raise ImageError("an image must be a data URL, or a file within --allow-image-dir")

    def _fetch(self, url: httpx.URL) -> bytes:
        if url.host not in map(str.lower, self.hosts):
            raise ImageError("URLs are fetched only from an --allow-image-host: send a data URL")
        data, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
        # A redirect could lead to any host, and a compressed body could be of any size.
        plain = {"accept-encoding": "identity"}
        with httpx.stream("GET", url, headers=plain, timeout=FETCH_SECONDS) as response:
            for chunk in response.raise_for_status().iter_raw():
                data += chunk
                if len(data) > MAX_FILE_BYTES or time.monotonic() > deadline:
                    raise ValueError(f"it is over {MAX_FILE_BYTES >> 20} MiB, or {FETCH_SECONDS} s")
        return bytes(data)
