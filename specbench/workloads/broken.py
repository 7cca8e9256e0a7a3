"""Applies `workload.broken_rows`."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator

from specbench.errors import InputError


@dataclasses.dataclass
class BrokenRows:
    """Watches one pass over a file's rows."""

    policy: str
    skipped: int = 0
    passed: int = 0
    first: InputError | None = None

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if self.policy == "skip":
                self.skipped, self.first = self.skipped + 1, self.first or error
            elif self.passed:
                raise InputError(f"{error} workload.broken_rows=skip leaves such rows out.") from error
            else:  # more likely a wrong setting than a broken row
                raise
        else:
            self.passed += 1

    def report(self) -> None:
        if self.first and not self.passed:
            raise self.first
        if self.first:
            warnings.warn(
                f"Skipped {self.skipped:,} of {self.skipped + self.passed:,} rows. The first: {self.first}",
                stacklevel=1,
            )
