import functools
import re
import shlex
from pathlib import Path

import pytest
import yaml

from specbench.config import CONF_DIR, check_keys
from specbench.cost.presets import ENGINES_FILE
from tests.command import run_cli

ROOT = Path(__file__).parents[1]
READMES = [ROOT / folder / "README.md" for folder in ("", "experiments", "benchmarks")]
PAGES = [*READMES, *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (file or page.name)
        assert linked.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    found = re.findall(r"python -m specbench(.*)", blocks)
    return [shlex.split(text, comments=True) for text in found if "--config-" not in text]


def first_job(words):
    return [re.sub(r"^([^\[{',]*),.*", r"\1", word) for word in words if word != "-m"]


def save_examples(page, monkeypatch):
    """Writes to the current folder each file that the page tells its reader to save."""
    for name, source in re.findall(r"Save it as `(.*?)`:\s+```python\n(.*?)```", page.read_text(), re.DOTALL):
        Path(name).write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())


def choices_in(words):
    """Gives the presets that a command chooses in each section that it touches. A task touches them all."""
    choices = {"task": (), "experiment": ()}
    for word in words:
        section = re.match(r"\+*(\w+)", word)[1]
        chooses = re.match(r"[^.=]*[=@]|[^=]*_target_=", word) and (CONF_DIR / section).is_dir()
        choices[section] = choices.get(section, ()) + ((word,) if chooses or "/launcher=" in word else ())
    return choices


def joined(jobs):
    """Joins commands that agree in their presets, so that Hydra checks all their keys in one composition."""
    groups = []
    for words in jobs:
        own = choices_in(words)
        groups.append(({}, {}))  # an empty group agrees with any command
        choices, overrides = next(
            group for group in groups if all(group[0].get(name, own[name]) == own[name] for name in own)
        )
        choices |= own
        overrides |= dict.fromkeys(words)
    return [list(overrides) for choices, overrides in groups if choices]


def test_commands_name_real_keys(in_an_empty_folder, monkeypatch):
    for page in PAGES:
        save_examples(page, monkeypatch)
    for words in joined(first_job(words) for page in PAGES for words in commands(page)):
        result = run_cli(*words, "--cfg", "job")
        assert result.status == 0, (words, result.err)
        check_keys(yaml.safe_load(result.out))


def test_a_key_is_not_checked_under_another_commands_preset():
    jobs = ["proposer=blend", "seed=1"], ["proposer.tree=false"], ["task=audit"], ["verifier=block", "seed=2"]
    assert joined(jobs) == [[*jobs[0], *jobs[3]], jobs[1], jobs[2]]


def test_experiments_use_only_the_public_interface():
    paths = [*ROOT.glob("experiments/**/*.py"), *ROOT.glob("experiments/*.ipynb")]
    scripts = "".join(path.read_text() for path in paths)
    assert set(re.findall(r"(?:from|import) (specbench[.\w]*)", scripts)) == {
        "specbench",
        "specbench.__main__",
    }


def code_in(text):
    """Gives what the text sets in code type, split at spaces and at the `=` of an override."""
    return set(re.findall(r"[\w.@]+", " ".join(re.findall(r"`([^`]+)`", text))))


@functools.cache
def scopes_of(manual):
    """Pairs each heading, table row and table column with the names under it, by the words that label it."""
    prose = re.sub(r"```.*?```", "", manual, flags=re.DOTALL)
    parts = re.findall(r"^#+ (.*)\n((?:(?!#).*\n)*)", prose, re.MULTILINE)
    for table in re.findall(r"(?:^\|.*\n)+", prose, re.MULTILINE):
        header, _, *rows = (line.split("|")[1:-1] for line in table.splitlines())
        parts += [(row[0], " ".join(row[1:])) for row in rows]
        parts += [(title, " ".join(cells)) for title, *cells in zip(header, *rows, strict=True)]
    return [(set(re.findall(r"`([^`]+)`", label)), code_in(body)) for label, body in parts]


def is_under(manual, labels, name):
    return any(name in names and labels & found for found, names in scopes_of(manual))


def has_key(manual, preset, key):
    """A key counts by its dotted name, under its section's prefix, or under its own preset's name."""
    section, dot, name = key.partition(".")
    spelled = key in manual and re.search(rf"[`' ]\+*{re.escape(key)}(=|`)" if dot else f"`{key}`", manual)
    return bool(spelled) or is_under(manual, {f"{section}.", preset}, name)


def has_preset(manual, group, preset):
    spelled = re.search(rf"(?<![\w.]){group}=(\w+,)*{preset}\b", manual)
    return bool(spelled) or is_under(manual, {group, f"{group}=", f"+{group}", f"+{group}="}, preset)


def keys_of(node, prefix):
    for key, value in node.items():
        if key not in ("defaults", "hydra", "_target_"):
            is_section = isinstance(value, dict) and key != "kernels"
            yield from keys_of(value, f"{prefix}{key}.") if is_section else [prefix + key]


def test_every_key_and_preset_is_in_the_manual():
    manual, missing = "\n".join(page.read_text() for page in PAGES), []
    for path in set(CONF_DIR.rglob("*.yaml")) - {ENGINES_FILE}:
        text, group = path.read_text(), path.parent.name
        prefix = "" if path.parent == CONF_DIR or "@package _global_" in text else f"{group}."
        keys = keys_of(yaml.safe_load(text), prefix)
        missing += [f"{key} of {path.name}" for key in keys if not has_key(manual, path.stem, key)]
        if path.parent != CONF_DIR and path.stem != "default" and not has_preset(manual, group, path.stem):
            missing.append(f"{group}={path.stem}")
    assert sorted(missing) == []


@pytest.mark.parametrize(
    ("manual", "found"),
    [
        ("Set `proposer.max_ngram`.\n", True),
        ("## `suffix`\nIt matches up to `max_ngram` tokens.\n", True),
        ("| Under `proposer.` | Default |\n|---|---|\n| `max_ngram` | 64 |\n", True),
        ("| Preset | Keys |\n|---|---|\n| `suffix` | `max_ngram` |\n", True),
        ("Set `max_ngram`, or `cache.max_ngram`.\n", False),
        ("## `suffix`\nIt copies.\n## `llama_cache`\nIt counts up to `max_ngram` tokens.\n", False),
        ("| Under `cache.` | Default |\n|---|---|\n| `max_ngram` | 4 |\n", False),
    ],
)
def test_a_key_does_not_count_under_another_owner(manual, found):
    assert has_key(manual, "suffix", "proposer.max_ngram") == found
