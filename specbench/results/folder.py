"""Claims and writes a run's folder, whose last file, such as `summary.json`, marks it as finished."""

import contextlib
import dataclasses
import datetime
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from specbench.errors import InputError, refusing
from specbench.migration import FORMAT_VERSION
from specbench.system import store
from specbench.system.credentials import Withheld, escaped, scrubbed
from specbench.system.files import atomic_write, writing
from specbench.system.locks import locked

if TYPE_CHECKING:
    from specbench.results.kind import Curve

# A table with the column `experts_read`. Any other is still written as version 1, which every release reads.
EXPERTS_TABLE_VERSION = 2
CONFIG_HEADER = f"# specbench run config, format {FORMAT_VERSION}\n"
TRACE_FILE = "generations.jsonl"
_HASH_LINE = re.compile(r"^# (.*) had the SHA-256 (\w+)\n", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path
    files: tuple[str, ...]  # that its task writes, the last one last
    track: Callable[["Curve"], None] = lambda curve: None  # shows a curve in wandb while it grows

    @property
    def progress(self) -> Path:
        return self.path / store.PROGRESS

    @property
    def has_progress(self) -> bool:
        return store.has_progress(self.path)

    @property
    def is_finished(self) -> bool:
        return any((self.path / name).exists() for name in self.files[-1:])

    @property
    def saved_config(self) -> str:
        """Gives the text of the folder's `config.yaml`, which is empty unless a run wrote it."""
        with contextlib.suppress(OSError, UnicodeError):
            if (file := self.path / "config.yaml").is_file():
                text = file.read_bytes().decode()
                return text if text.startswith(CONFIG_HEADER) else ""
        return ""

    @contextlib.contextmanager
    def claimed(self, saved_config: str) -> Iterator["RunFolder"]:
        """Writes `config.yaml`. Refuses a folder in which it would replace different results."""
        path, saved = self.path, saved_config.encode()
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
        with locked(path, "output_dir"):
            present = [name for name in ("config.yaml", *self.files) if (path / name).exists()]
            earlier = self.saved_config
            if present and not earlier:
                raise InputError(
                    f"{path} already holds {present[0]}, which this run would replace; "
                    "set another output_dir."
                )
            if earlier != saved_config and (self.is_finished or _holds_other_task(path, _task(saved))):
                raise InputError(
                    f"{path} holds a finished run with a different config or input; change output_dir."
                    + changed_inputs(earlier, saved_config)
                )
            if earlier != saved_config and self.has_progress:
                raise InputError(
                    f"{path} holds an unfinished run with a different config or input. Start that one again "
                    "to finish it, or delete the folder, or change output_dir."
                    + changed_inputs(earlier, saved_config)
                )
            with atomic_write(path / "config.yaml") as file:
                file.write(saved)
            yield self

    def finish(self, content: dict[str, Any]) -> None:
        with atomic_write(self.path / self.files[-1]) as file:
            file.write(json_bytes({"format_version": FORMAT_VERSION} | content))

    def forget_progress(self) -> None:
        store.forget_progress(self.path)


def _holds_other_task(folder: Path, task: str | None) -> bool:
    """Tells whether another task saved its config there, and more. Only that task knows its files."""
    with contextlib.suppress(OSError):
        theirs = _task((folder / "config.yaml").read_bytes())
        return theirs != task and any(path.name != "config.yaml" for path in folder.glob("[!.]*"))
    return False


def _task(saved_config: bytes) -> str | None:
    found = re.search(rb"^task: (\w+)", saved_config, re.MULTILINE)
    return found[1].decode() if found else None


def json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(scrubbed(content), indent=2, allow_nan=False).encode() + b"\n"


def config_text(config: dict[str, Any], input_hashes: dict[str, str]) -> str:
    """Gives the text of `config.yaml`. Two runs are the same run if theirs are equal."""
    text = yaml.safe_dump(_escaped(config), sort_keys=False, allow_unicode=True)
    if "\x85" in text:  # unescaped, YAML reads this line break back as a space
        text = yaml.safe_dump(_escaped(config), sort_keys=False)
    text = CONFIG_HEADER + text
    return text + "".join(
        f"# {_one_line(key)} had the SHA-256 {digest}\n" for key, digest in input_hashes.items()
    )


def split_config(saved_config: str) -> tuple[str, dict[str, str]]:
    """Parts the text of a `config.yaml` from the hashes of its inputs."""
    return _HASH_LINE.sub("", saved_config), dict(_HASH_LINE.findall(saved_config))


def changed_inputs(earlier: str, saved_config: str) -> str:
    """Names, in a sentence, the inputs in which two texts of `config.yaml` differ, if nothing else does."""
    (their_config, theirs), (config, ours) = split_config(earlier), split_config(saved_config)
    if config != their_config:
        return ""
    keys = ", ".join(key for key in ours | theirs if ours.get(key) != theirs.get(key))
    return f" The content of {keys} has changed since, or was not recorded."


def holds_results(folder: Path) -> bool:
    """Tells whether a run or a sweep wrote this folder."""
    return bool(RunFolder(folder, ()).saved_config) or os.path.isfile(folder / "multirun.yaml")


def new_folder(parent: Path, stem: str | None = None) -> Path:
    """Names a folder by the time, and then `stem`. Making it claims it, so no two runs get the same."""
    stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S") + (f"-{stem}" if stem else "")
    names = itertools.chain([stamp], (f"{stamp}_{number}" for number in itertools.count(2)))
    with refusing(f"Cannot make a folder in {parent}", "set output_dir", OSError):
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                (path := parent / next(names)).mkdir()
                return path


def _one_line(key: str) -> str:
    """A key of a user's mapping may hold what would end a comment."""
    return key if key.isprintable() else ascii(key)


def _escaped(value: Any) -> Any:
    if isinstance(value, Withheld):
        return str(value)
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return escaped(value) if isinstance(value, str) else value
