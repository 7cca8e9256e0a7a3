"""Reads the files of a run's folder. Anyone may have written them, so they are only ever data."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from specbench.errors import InputError
from specbench.migration import FORMAT_VERSION
from specbench.system.credentials import masked
from specbench.system.files import as_text_stream
from specbench.system.small_json import MAX_BYTES, read_small_text

Content = dict[str, Any]
Interval = Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)]
MOST_DEPTH = 32
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CONFIG_VERSION = re.compile(r"# specbench run config, format (\d+)")


class Unreadable(InputError):
    """A folder is unfinished, damaged or of a newer format. `cause` names the file at fault."""

    def __init__(self, folder: Path, cause: str, is_newer: bool = False) -> None:
        super().__init__(folder, cause, is_newer)
        self.folder, self.cause, self.is_newer = folder, cause, is_newer

    def __str__(self) -> str:
        remedy = "" if self.is_newer else "; restore it, or run it again with another output_dir"
        return f"Cannot read {self.folder}: {self.cause}{remedy}."


class Schema(BaseModel, strict=True, defer_build=True):
    """Lists what readers rely on in a file. Keys that it does not list may hold anything."""

    @classmethod
    def check(cls, content: Any) -> None:
        """Raises a `ValueError` that names the first key at fault."""
        try:
            cls.model_validate(content)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "the content"
            missing = fault["type"] == "missing" or fault["input"] is None
            raise ValueError(f"{where} is {'missing' if missing else repr(fault['input'])[:40]}") from None


class Provenance(Schema):
    versions: dict | None = None
    device: dict | None = None
    target: dict | None = None
    draft: dict | None = None
    heads: list[dict] | None = None
    ngram_kernels: str | None = None
    workload: dict | None = None
    choices: dict | None = None
    input_sha256: dict | None = None


class ComponentConfig(Schema):
    target: str = Field(alias="_target_")


class ConfigFile(Schema):
    task: str
    target: ComponentConfig
    draft: ComponentConfig
    proposer: ComponentConfig
    verifier: ComponentConfig
    length: ComponentConfig
    sampling: dict
    workload: dict
    draft_len: NonNegativeInt | None = None
    batch_size: NonNegativeInt
    seed: NonNegativeInt


def read_json(path: Path, schema: type[Schema], newest: int = FORMAT_VERSION) -> Content:
    with reading(path):
        schema.check(content := plain(versioned_json(path, newest), escaped=False))
        return content


def versioned_json(path: Path, newest: int = FORMAT_VERSION) -> Content:
    content = json.loads(read_small_text(path))
    check_version(path, content.get("format_version") if isinstance(content, dict) else None, newest)
    return content


def read_config(folder: Path, schema: type[Schema]) -> dict[str, Any]:
    with reading(folder / "config.yaml") as path:
        text, depth = read_small_text(path), 0
        if header := _CONFIG_VERSION.match(text):
            check_version(path, int(header[1]))
        # Events are flat, so aliases and nesting are refused before they can grow.
        for event in yaml.parse(text, _LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
                raise ValueError("it uses YAML aliases or tags, which no run writes")
            if depth > MOST_DEPTH:
                raise RecursionError
        config = plain(yaml.load(text, _LOADER), escaped=True)
        schema.check(config)
        return masked(config)  # an earlier release saved credentials


def task_in(folder: Path) -> str | None:
    """Gives the task that a run's `config.yaml` names, which may be none, or None if no run wrote one."""
    with contextlib.suppress(Unreadable), reading(folder / "config.yaml") as path:
        lines = lines_of(path)
        if _CONFIG_VERSION.match(next(lines, "")):
            return next((line[5:].strip() for line in lines if line.startswith("task:")), "")
    return None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turns whatever goes wrong with this file into `Unreadable`."""

    def unreadable(fault: str) -> Unreadable:
        return Unreadable(path.parent, f"{path.name} {fault}")

    try:
        if not path.is_file():  # a pipe or a device would be read for ever
            raise unreadable("is missing")
        yield path
    except Unreadable:
        raise
    except RecursionError as error:
        raise unreadable("is damaged (it is nested too deeply)") from error
    except OSError as error:
        raise unreadable(f"cannot be read ({error.strerror or _brief(error)})") from error
    except (ValueError, OverflowError, yaml.YAMLError) as error:
        raise unreadable(f"is damaged ({_brief(error)})") from error


def lines_of(path: Path) -> Iterator[str]:
    with as_text_stream(path.open("rb")) as file:
        yield from (line for line in iter(lambda: file.readline(MAX_BYTES), "") if not line.isspace())


def check_version(path: Path, version: Any, newest: int = FORMAT_VERSION) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"its format_version is {'missing' if version is None else repr(version)[:40]}")
    if version > newest:
        cause = f"{path.name} has format {version}, and this specbench reads up to {newest}; upgrade it"
        raise Unreadable(path.parent, cause, is_newer=True)


def _brief(error: Exception) -> str:
    mark = getattr(error, "problem_mark", None)
    text = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error)
    return " ".join(text.split())[:200].rstrip(".")


def plain(value: Any, escaped: bool, depth: int = 0) -> Any:
    """`escaped` undoes what keeps a saved `${...}` from being an interpolation. Nothing is resolved."""
    if depth > MOST_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {key: plain(item, escaped, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item, escaped, depth + 1) for item in value]
    if escaped and isinstance(value, str) and "\\${" in value:
        return re.sub(r"(?<!\\)((?:\\\\)*)\\\$\{", lambda found: found[1][::2] + "${", value)
    if not escaped and isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"it holds the number {value}")
    return value
