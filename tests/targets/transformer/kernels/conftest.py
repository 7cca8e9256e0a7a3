import pytest

from specbench.system.library import (
    INSTRUCTION_SETS,
    BuildError,
    instruction_sets,
)

try:
    KNOWN = instruction_sets()
except BuildError:
    KNOWN = ()


def marks_of(setting):
    """Each instruction set is a library of its own to build, so the quick tests take only the fastest."""
    if setting not in INSTRUCTION_SETS or setting in KNOWN[:1]:
        return ()
    return pytest.mark.slow, pytest.mark.skipif(setting not in KNOWN, reason=f"this machine lacks {setting}")


@pytest.fixture
def fastest():
    return KNOWN[0] if KNOWN else pytest.skip("there is no C++ compiler")


@pytest.fixture(params=[pytest.param(each, marks=marks_of(each)) for each in INSTRUCTION_SETS])
def instructions(request):
    return request.param
