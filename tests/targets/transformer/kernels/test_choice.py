import ctypes
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from specbench.errors import InputError
from specbench.system import library
from specbench.targets.transformer import kernels
from specbench.targets.transformer.kernels import choose_kernels
from specbench.targets.transformer.kernels.cpu import CpuKernels
from specbench.targets.transformer.kernels.gpu import GpuKernels, GpuKernelsOnCpu
from specbench.targets.transformer.kernels.native.kernels import SOURCES
from specbench.targets.transformer.kernels.unrolled import UnrolledKernels
from specbench.targets.transformer.shapes import load_random


def choose(setting, platform="cpu", on_mesh=False):
    return choose_kernels(setting, "m", "float32", on_mesh, platform)


@pytest.fixture
def first_use(monkeypatch, tmp_path):
    """As in a new process, on a machine that has built nothing."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("instruction_sets", "register"):
        monkeypatch.setattr(library, name, getattr(library, name).__wrapped__)
    kernels._first_available.cache_clear()
    yield
    kernels._first_available.cache_clear()


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-c++", "no C.. compiler"), ("false", "false failed")]
)
def test_with_no_compiler_auto_says_so_once_and_native_is_refused(first_use, monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert [choose("auto"), choose("auto")] == [CpuKernels()] * 2
    assert ["Models run on XLA" in str(each.message) for each in said] == [True]
    with pytest.raises(InputError, match=f"{cause}.*Install g.. or clang"):
        load_random("tiny", kernels="native")


def test_a_cache_that_cannot_be_written_is_named(fastest, first_use, tmp_path):
    (tmp_path / "specbench").touch()
    with pytest.raises(InputError, match="XDG_CACHE_HOME"):
        choose("native")


@pytest.mark.parametrize(
    ("platform", "on_mesh", "place", "usual", "plain"),
    [("gpu", False, "a GPU", GpuKernels, UnrolledKernels), ("cpu", True, "a mesh", CpuKernels, CpuKernels)],
)
def test_accelerators_and_meshes_get_xla(platform, on_mesh, place, usual, plain):
    chosen = [choose(each, platform, on_mesh) for each in ("auto", "xla", "gpu")]
    assert chosen == [usual(), plain(), GpuKernels() if platform == "gpu" else GpuKernelsOnCpu()]
    with pytest.raises(InputError, match=f"not {place}"):
        choose("native", platform, on_mesh)


def test_each_setting_leads_to_its_kernels(fastest, instructions):
    chosen = [choose(each).name for each in ("auto", "native", instructions, "xla", "gpu")]
    assert chosen == [f"native {fastest}", f"native {fastest}", f"native {instructions}", "xla", "gpu"]
    with pytest.raises(InputError, match="auto"):
        load_random("tiny", kernels="fast")


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(library, "instruction_sets", lambda: ("portable",))
    with pytest.raises(InputError, match="lacks it; choose from portable"):
        choose("avx2")


@pytest.mark.slow
def test_jobs_that_start_together_each_get_a_whole_library(fastest, first_use, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(lambda _: ctypes.CDLL(library.library_file(SOURCES, "portable")), range(3)))
    assert all(each.specbench_linear for each in loaded)
    assert [path.suffix for path in (tmp_path / "specbench" / "kernels").iterdir()] == [".so"]
