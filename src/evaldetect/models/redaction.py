"""Keeping API keys out of results, messages and logs."""

import base64
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

HIDDEN = "[redacted]"
_SECRET_NAME = re.compile(
    r"(^|[_-])((api)?key|token|secret|password|auth|authorization|credentials?|cookie|sig)$", re.I
)
_SHORTEST_KEY = 12  # anything shorter may be a placeholder such as "none", and so a word in a reply
_HALF_MASKED = r"(?<![\w-])[\w-]+\*{4,}[\w-]*"  # how providers quote a wrong key


class Redactor:
    """Hides the keys given, any in the URL or the arguments, and any in the environment."""

    def __init__(self, keys: list[str | None], url: str | None, arguments: Any) -> None:
        ambient = [value for value in _secrets(os.environ) if len(value) >= _SHORTEST_KEY]
        found = [*keys, *_url_secrets(url or ""), *_secrets(arguments), *ambient]
        self._keys = sorted({key.strip() for key in found if key} - {""}, key=len, reverse=True)

    def reply(self, text: str) -> str:
        for key in self._keys:
            if len(key) >= _SHORTEST_KEY:
                text = text.replace(key, HIDDEN)
        return text

    def message(self, text: str) -> str:
        words = [rf"(?<!\w){re.escape(key)}(?!\w)" for key in self._keys]
        return re.sub("|".join([*words, _HALF_MASKED]), HIDDEN, self.reply(text))

    @contextmanager
    def logs(self) -> Iterator[None]:
        """Redact what HTTP clients and Inspect log meanwhile: they quote URLs and error bodies."""
        loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
        handlers = {handler for each in loggers for handler in getattr(each, "handlers", ())}
        for handler in handlers:
            handler.addFilter(self._filter)
        try:
            yield
        finally:
            for handler in handlers:
                handler.removeFilter(self._filter)

    def _filter(self, record: logging.LogRecord) -> bool:
        with suppress(TypeError, ValueError):  # logging itself reports a malformed record
            record.msg, record.args = self.message(record.getMessage()), None
        if record.exc_info:
            record.exc_text = logging.Formatter().formatException(record.exc_info)
            record.exc_info = None
        for name, value in list(vars(record).items()):
            if isinstance(value, str):
                setattr(record, name, re.sub(_HALF_MASKED, HIDDEN, self.reply(value)))
        return True


def public_url(url: str | None) -> str | None:
    """A URL without its userinfo and query."""
    if not url:
        return None
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def public(value: Any) -> Any:
    """Arguments as JSON, without those named like a key. An object is known by its type."""
    if isinstance(value, Mapping):
        return {str(k): public(v) for k, v in value.items() if not _SECRET_NAME.search(str(k))}
    if isinstance(value, list | tuple):
        return [public(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__


def _secrets(arguments: Any) -> Iterator[str]:
    if isinstance(arguments, Mapping):
        for name, value in arguments.items():
            if isinstance(value, str) and _SECRET_NAME.search(str(name)):
                yield value.removeprefix("Bearer ")
            yield from _secrets(value)


def _url_secrets(url: str) -> Iterator[str]:
    parts = urlsplit(url)
    if secret := parts.password or parts.username:
        basic = unquote(f"{parts.username}:{parts.password or ''}")
        yield from (secret, unquote(secret), base64.b64encode(basic.encode()).decode())
    yield from _secrets(dict(parse_qsl(parts.query)))
    yield from _secrets(dict(pair.partition("=")[::2] for pair in parts.query.split("&")))
