"""Recognizing URLs, and removing their credentials."""

import re

_URL = re.compile(r"([a-z][a-z0-9+.-]*://)([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?", re.IGNORECASE)


def is_url(source: str) -> bool:
    """Return whether `source` starts with a scheme."""
    return bool(_URL.match(source))


def redact_url(source: str) -> str:
    """Return only the scheme, host and port of a URL, because cameras also accept credentials in the path and query."""
    if not (match := _URL.match(source)):
        return source
    scheme, authority, remainder = match.groups()
    host = authority.rpartition("@")[2]
    # An @ after the authority may end a password that contains a slash, so the apparent host may be a credential.
    return scheme + (host if "@" not in remainder and _HOST_AND_PORT.fullmatch(host) else "(hidden)")
