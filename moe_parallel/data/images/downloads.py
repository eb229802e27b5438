"""The images that the data gives as URLs. Each is fetched once, however many rows, processes and runs need it."""

import base64
import contextlib
import fcntl
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from http.client import HTTPException, IncompleteRead, InvalidURL
from pathlib import Path

import xxhash

from moe_parallel.data.rows import BrokenRow
from moe_parallel.errors import first_line, writing_to
from moe_parallel.files.names import cache_folder

MOST_BYTES = 2**28
_TIMEOUT_SECONDS = 60


@dataclass
class Downloads:
    _failures: dict[str, str] = field(default_factory=dict)  # by URL, in this process

    def fetch(self, url: str, name: str) -> bytes:
        """Return the URL's content from the cache, or download it. `name` names the image in error messages.

        At most one byte more than `MOST_BYTES` is returned.
        """
        if url in self._failures:
            raise BrokenRow(self._failures[url])
        path = _path_of(url)
        with writing_to(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                with contextlib.suppress(OSError):  # some file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)  # another worker may be fetching it
                file.seek(0)
                checksum, data = file.read(16), file.read()
                if checksum != xxhash.xxh3_128_digest(data):
                    data = _download(url, name)
                    file.truncate(0)
                    file.write(xxhash.xxh3_128_digest(data) + data)
        return data

    def forget(self, url: str, problem: str) -> None:
        """Record that the URL gave no usable image, and remove it from the cache so that the next run tries again.

        The server may have sent an error, or a page that says to come back later.
        """
        self._failures[url] = problem
        with contextlib.suppress(OSError):
            _path_of(url).unlink()


def _path_of(url: str) -> Path:
    return cache_folder() / "images" / xxhash.xxh3_128_hexdigest(url.encode())


def _download(url: str, name: str) -> bytes:
    try:
        with urllib.request.urlopen(_request_for(url), timeout=_TIMEOUT_SECONDS) as response:
            data = response.read(MOST_BYTES + 1)
            if response.length and len(data) <= MOST_BYTES:
                raise IncompleteRead(data, response.length)
    except (ValueError, InvalidURL):  # whose message may quote a part of the password
        raise BrokenRow(f"{name} is not a valid URL. Percent-encode any /, ? or # in its password.") from None
    except (OSError, HTTPException) as error:
        raise BrokenRow(f"{name} cannot be fetched ({first_line(error)[:200]}). Check the address.") from None
    return data


def _request_for(url: str) -> urllib.request.Request:
    """Build a request with the URL's user name and password in a header that a redirect does not pass on."""
    parts = urllib.parse.urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if credentials:
        encoded = base64.b64encode(urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
        request.add_unredirected_header("Authorization", f"Basic {encoded.decode()}")
    return request
