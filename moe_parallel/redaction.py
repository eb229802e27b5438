"""Keeping secrets out of what is printed or stored. Every error, log line and warning passes through `redact`."""

import os
import re
import reprlib
from collections.abc import Sequence
from typing import Any

HIDDEN = "***"

# Not eos_token and its like.
_NAME = r"(?:(?:hub|hf|auth|access|api|github)[-_]?token|(?:api|access|private)[-_]?key|secret|passw(?:or)?d)"
_SECRET_NAME = re.compile(rf"(?i:.*{_NAME}.*|(.*\.)?token|env(\..*)?)|[A-Z0-9_]+_(TOKEN|KEY)", re.DOTALL)
# Each has what stays as its first group, and the secret after it.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"(://)(?:[^\s/:]*:(?!\d+/)\S*|[^\s/]*)(?=@)",  # a URL's user and password
        # Its query or fragment, which may be a signature. urllib3 quotes a URL with no host, after "url: ".
        r"((?:://|\burl: /)[^\s?#]{0,2000}(?:\?|#(?=\w+=)))[\w%](?:\S*[^\s'\").,])?",
        r"((?i:authorization)\W{1,8}b?\W?Basic |\bBearer )[\w.~+/=-]{8,}",
        r"(\b)hf_[A-Za-z0-9]{20,}",
    )
]
# A secret's name and its value on one line, whatever a typo has put between them.
_ASSIGNMENT = re.compile(
    rf"""(?:(?i:{_NAME}|\btoken\b)\w{{0,40}}|[A-Z0-9]_(?:TOKEN|KEY))[^\w\n:=]{{0,4}}[:=][^\w\n]{{0,9}}([^\s'",\]}}]+)"""
)
_SHORTEST_SECRET = 8  # a shorter value would hide ordinary words
_known: set[str] = set()


def is_secret(name: str) -> bool:
    """Whether a flag, a key or an environment variable of this name may hold a secret."""
    return _SECRET_NAME.fullmatch(name.lstrip("-")) is not None


def remember_secret(value: str) -> None:
    """Make `redact` hide this value wherever it appears. Secrets in the environment are hidden already."""
    _known.add(value)


def remember_secrets_in(text: str) -> None:
    """Find the secrets in a config or a command line before it is parsed, since a typo can move one anywhere."""
    _known.update(_ASSIGNMENT.findall(text))


def redact(text: str) -> str:
    secrets = _known | {value for name, value in os.environ.items() if is_secret(name) and name != "ENV"}
    for secret in sorted(map(str.strip, secrets), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def quoted(value: Any, name: str = "") -> str:
    """Quote the value of the key `name` for a message. It is redacted before it is shortened."""
    return reprlib.repr(without_secrets(value, name))


def without_secrets(value: Any, name: str = "") -> Any:
    """Return a copy of a value, a list or a mapping that has `HIDDEN` in the place of each secret."""
    if is_secret(name):
        return HIDDEN
    if isinstance(value, dict):
        return {without_secrets(key): without_secrets(each, str(key)) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    return redact(value) if type(value) is str else value  # an enum stays one


def redact_command(words: Sequence[str]) -> list[str]:
    redacted, follows_secret = [], False
    for word in words:
        flag, equals, _ = word.partition("=")
        if word.startswith("--"):
            follows_secret = is_secret(flag)
            redacted.append(f"{flag}={HIDDEN}" if follows_secret and equals else redact(word))
        else:
            redacted.append(HIDDEN if follows_secret else redact(word))
    return redacted
