import re
from pathlib import Path

import specbench

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "python.md").read_text()


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(specbench, name) for name in specbench.__all__)
    assert [name for name in specbench.__all__ if f"`{name}`" not in PAGE] == []
    assert not hasattr(specbench, "nonsense")


def test_the_examples_of_the_python_page_run():
    names = {"__name__": __name__}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert names["run"].summary["tokens"] == 64 and "Periodic" in names
