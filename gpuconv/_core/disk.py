"""The cache on disk, for compiled kernels and tuned choices. It may be deleted at any time."""

import atexit
import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def cache_root() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("GPUCONV_CACHE_DIR") or f"{user_cache}/gpuconv"))


@cache
def _temporary_root() -> Path:
    """Where files are kept until exit, if the user's cache cannot be written."""
    path, owner = tempfile.mkdtemp(prefix="gpuconv-"), os.getpid()
    # A forked child inherits the handler, but not the folder.
    atexit.register(lambda: shutil.rmtree(path, True) if os.getpid() == owner else None)
    return Path(path)


def read(folder: str, pattern: str) -> list[tuple[Path, bytes]]:
    """The readable files of a folder of the cache whose names match."""
    found = []
    for root in (cache_root(), _temporary_root()):
        with suppress(OSError):
            found += [(path, path.read_bytes()) for path in (root / folder).glob(pattern)]
    return found


def write(folder: str, name: str, data: bytes) -> Path:
    """Keep a file. Other processes see all of it or nothing."""

    def into(root: Path) -> Path:
        (root / folder).mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=root / folder, suffix=".part", delete=False) as file:
            file.write(data)
        return Path(file.name).replace(root / folder / name)

    try:
        return into(cache_root())
    except OSError:
        return into(_temporary_root())
