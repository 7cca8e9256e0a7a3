"""Writes docs/reference/api.md from the public names' signatures and docstrings. Run it when they change."""

import ast
import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import specbench

PAGE = Path(__file__).parent / "reference" / "api.md"
HEAD = """# Python reference

Import each name from `specbench`. [Python](python.md) says which to use for what, and `help(name)` has
the whole docstring. `python docs/write_api.py` writes this page from the source.
"""
COMPONENTS = """## Writing a component

In shapes, `rows` are the batch slots. A proposer, a verifier and a target each also have a `name`, which
is by default the class's in snake case, and `caveats`, which are [sentences](timing.md#caveats) to store
with the run.
"""
# Those who write a component need these classes' members, with their shapes.
CONTRACTS = (
    *("Proposer", "Context", "History", "Tree", "Draft", "Setup", "Arrivals", "Outcome", "Scores", "Chunk"),
    *("Internals", "CacheView", "CachedLayer", "Drafting", "Verifier", "Law", "Target"),
)
# Users get these from a function, and never call the class.
NOT_BUILT = ("Run", "Audit", "TraceComparison", "Training", "Trace")
# Only specbench's own readers set these fields of a `Request`.
INTERNAL = ("later", "logged_sampling", "lengths_only", "copies_user", "recordings", "place")
SECTIONS = {
    "Decoding, auditing and training": (),
    "Proposers": ("proposers", "ngram"),
    "Verifiers": ("verifiers",),
    "Targets and workloads": ("targets", "workloads"),
    "Cost and prediction": ("cost", "simulate"),
    "Results, tables and figures": ("report",),
}


def summary(docstring: str | None) -> str:
    return " ".join((docstring or "").partition("\n\n")[0].split())


def arguments(function: Callable[..., Any]) -> str:
    """Gives the public parameters. A default that is no plain value is shown as an ellipsis."""
    shown = []
    for each in inspect.signature(function).parameters.values():
        if each.name not in ("self", *INTERNAL) and not each.name.startswith("_"):
            is_plain = each.default is each.empty or isinstance(
                each.default, str | int | float | tuple | None
            )
            shown.append(each.replace(annotation=each.empty, default=each.default if is_plain else ...))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def entry(name: str) -> str:
    public = getattr(specbench, name)
    is_called = inspect.isfunction(public) or (dataclasses.is_dataclass(public) and name not in NOT_BUILT)
    return f"- `{name}{arguments(public) if is_called else ''}`: {summary(inspect.getdoc(public))}"


def remark_on(node: ast.stmt, lines: list[str]) -> str:
    """Gives the comment beside a field, or else the one above it."""
    above = takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[: node.lineno - 1]))
    return lines[node.lineno - 1].partition("  # ")[2] or " ".join(
        line.lstrip("# ") for line in [*above][::-1]
    )


def members(contract: type) -> Iterator[str]:
    source = textwrap.dedent(inspect.getsource(contract))
    for node in ast.parse(source).body[0].body:  # type: ignore[attr-defined]
        if isinstance(node, ast.AnnAssign):
            remark = remark_on(node, source.splitlines())
            default = (
                f" = {ast.unparse(node.value)}" if isinstance(node.value, ast.Constant | ast.Tuple) else ""
            )
            field = (
                f"`{ast.unparse(node.target)}: {ast.get_source_segment(source, node.annotation)}{default}`"
            )
            yield f"- {field}: {remark}".removesuffix(": ")
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and node.name != "replace":
            member = getattr(contract, node.name)
            call = node.name + ("" if isinstance(member, property) else arguments(member))
            yield f"- `{call}`: {summary(ast.get_docstring(node))}".removesuffix(": ")


def section_of(name: str) -> str:
    package = inspect.getmodule(getattr(specbench, name)).__name__.split(".")[1]  # type: ignore[union-attr]
    return next((title for title, packages in SECTIONS.items() if package in packages), next(iter(SECTIONS)))


def page() -> str:
    lines, others = [HEAD], sorted(set(dir(specbench)) - set(CONTRACTS), key=str.lower)
    for title in SECTIONS:
        lines += [f"## {title}\n", *(entry(name) for name in others if section_of(name) == title), ""]
    lines.append(COMPONENTS)
    for name in CONTRACTS:
        contract = getattr(specbench, name)
        base = contract.__base__.__name__
        inherits = f" It also has the members of `{base}`." * (base in CONTRACTS)
        lines += [
            f"### `{name}`\n",
            f"{summary(inspect.getdoc(contract))}{inherits}\n",
            *members(contract),
            "",
        ]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
