"""Finished API replies, stored as they arrive so that none is paid for twice."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path

from evaldetect.errors import InputError
from evaldetect.models.chat import Reply
from evaldetect.storage.sharing import locked

VERSION = 1
_LOCK_SECONDS = 60


class ReplyLog:
    """Replies by key, in an SQLite file, or in memory if there is no path."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._memory: dict[str, Reply] = {}

    def __str__(self) -> str:
        return str(self.path or "memory")

    def create(self) -> None:
        """Make the file, so that a store that cannot be written fails before any call is paid."""
        if self.path:
            with self._open(self.path) as database:
                database.execute("BEGIN IMMEDIATE")
                database.execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply)")
                database.execute(f"PRAGMA user_version = {VERSION}")

    def claimed(self, keys: Sequence[str]) -> AbstractContextManager[object]:
        """Processes that want the same replies take turns, so that only the first one pays."""
        if not self.path or len(self.get(keys)) == len(keys):
            return nullcontext()
        self.create()
        return locked(self.path.parent, hashlib.sha256("".join(keys).encode()).hexdigest())

    def get(self, keys: Iterable[str]) -> dict[str, Reply]:
        """The replies that are stored for any of these keys."""
        if not self.path or not self.path.exists():
            return {key: self._memory[key] for key in keys if key in self._memory}
        with self._open(self.path) as database:
            if not _version(database):  # another process is creating it
                return {}
            return {
                key: Reply(**json.loads(row[0]))
                for key in keys
                for row in database.execute("SELECT reply FROM replies WHERE key = ?", (key,))
            }

    def add(self, key: str, reply: Reply) -> None:
        """Store a reply durably. If two processes race, both go on to read the first one's."""
        if not self.path:
            self._memory.setdefault(key, reply)
            return
        fields = {"text": reply.text, "reasoning": reply.reasoning, "finish": reply.finish}
        with self._open(self.path) as database:
            database.execute(
                "INSERT OR IGNORE INTO replies VALUES (?, ?)", (key, json.dumps(fields))
            )

    @contextmanager
    def _open(self, path: Path) -> Iterator[sqlite3.Connection]:
        # A connection for each use, because replies are written and read on different threads.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(path, timeout=_LOCK_SECONDS)) as database, database:
                if (version := _version(database)) > VERSION:
                    raise InputError(
                        f"{path} has format version {version}, and this evaldetect reads up to "
                        f"{VERSION}. Upgrade evaldetect."
                    )
                yield database
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"Replies cannot be stored in {path}: {error}. Choose another folder with store= "
                "or $EVALDETECT_STORE."
            ) from None


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])
