"""Compiled functions on disk, which any number of processes may read and write at once.

A library's file is named by the digest of its bytes, and is checked against it before it is loaded.
A small file for each function names its library. Every file appears whole, by a rename. The cache
only saves time, so a disk that is full or cannot be written to is no error.
"""

import ctypes
import datetime
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

_KEPT = 62 * 24 * 3600  # seconds, for which a folder that is no longer written to stays
_FOLDERS = "compiled-[0-9][0-9][0-9][0-9]-[0-9][0-9]-" + "[0-9a-f]" * 32


def digest(content: str | bytes) -> str:
    data = content.encode() if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:32]


class DiskCache:
    """The folder of one compiler, processor and month. Starting anew each month keeps it small."""

    def __init__(self, identity: str) -> None:
        root = os.environ.get("CFPP_CACHE_DIR") or platformdirs.user_cache_dir("cfpp", False)
        month = datetime.date.today().strftime("%Y-%m")
        self.folder = Path(root).expanduser().absolute() / f"compiled-{month}-{digest(identity)}"
        self._libraries: dict[str, ctypes.CDLL] = {}  # those that are loaded, by their file's name

    def find(self, key: str) -> ctypes.CDLL | None:
        """The library that was stored under a key, if it is there and undamaged."""
        with suppress(OSError, ValueError):
            return self._load((self.folder / key).read_text(encoding="ascii"))
        return None

    def store(self, library: Path, keys: Iterable[str]) -> ctypes.CDLL | None:
        """Keep a copy of a library under each key, and load it. None if that cannot be done."""
        with suppress(OSError):
            if not self.folder.exists():
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._remove_old_folders()
            content = library.read_bytes()
            name = digest(content) + library.suffix
            self._write(name, content)
            for key in keys:
                self._write(key, name.encode())
            return self._load(name)
        return None

    def _load(self, name: str) -> ctypes.CDLL | None:
        path = self.folder / name
        if name not in self._libraries and digest(path.read_bytes()) == path.stem:
            self._libraries[name] = ctypes.CDLL(str(path))
        return self._libraries.get(name)

    def _write(self, name: str, content: bytes) -> None:
        handle, path = tempfile.mkstemp(dir=self.folder)
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(path, self.folder / name)

    def _remove_old_folders(self) -> None:
        for folder in self.folder.parent.glob(_FOLDERS):
            if time.time() - folder.stat().st_mtime > _KEPT:
                shutil.rmtree(folder, ignore_errors=True)
