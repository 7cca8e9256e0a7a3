"""Writing files so that a crash or a full disk leaves the old content whole."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from specbench.errors import InputError


@contextlib.contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` once the block has ended well."""
    destination = Path(path).resolve()
    partial = destination.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing(path):
            destination.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if destination.exists():
                shutil.copymode(destination, partial)
            partial.replace(destination)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def writing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({error.strerror or error}); free some space, or choose another path."
        ) from error
