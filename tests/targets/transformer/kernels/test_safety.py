"""What Python cannot see: the threads, and reads and writes out of bounds."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from specbench.targets.transformer.kernels import native

HERE = Path(__file__).parent
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's affinity and LD_PRELOAD")
# A cache of values that is a block shorter than its keys, which no caller in the package can pass.
OVERRUN = """
import numpy as np
from jax import numpy as jnp
from specbench.targets.transformer.cache import Entries, View
from specbench.targets.transformer.kernels.native.kernels import NativeKernels
keys, new = np.ones((1, 1, 2, 1, 8, 8), np.float32), np.ones((1, 1, 2, 1, 8), np.float32)
cache, view = Entries(keys, jnp.array(keys)[:, :, :1]), View(0, 0, True, True, 0, 16)
print(NativeKernels().attend(new[:, :, :1], new, cache, view, 0, 9))
"""


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout


def test_there_is_a_thread_for_each_allowed_cpu_after_a_fork_too(fastest, tmp_path):
    program = tmp_path / "threads"
    output_of(
        *COMPILER, "-std=c++17", "-pthread", "-I", native.__path__[0], HERE / "threads.cc", "-o", program
    )
    for cpus in map(str, {1, min(2, len(os.sched_getaffinity(0)))}):
        assert output_of(program, cpus).split() == [cpus, cpus]


@pytest.fixture
def sanitized(fastest, tmp_path):
    """Runs Python with every library built again, under AddressSanitizer."""
    libraries = [
        output_of(*COMPILER, f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(map(os.path.isabs, libraries)):
        pytest.skip("the compiler has no libasan.so")
    environment = os.environ | {
        "CXX": shlex.join([*COMPILER, "-fsanitize=address"]),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "XDG_CACHE_HOME": str(tmp_path),
    }

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, cwd=HERE.parents[3], capture_output=True, text=True)

    return run


@pytest.mark.slow
def test_the_ngram_kernels_are_clean_under_address_sanitizer(sanitized):
    checks = "ngram/test_native.py", "ngram/test_forest_native.py", "proposers/test_blend_native.py"
    done = sanitized("-m", "pytest", "-qxs", *(f"tests/{each}" for each in checks), "-k", "corrupt")
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_the_kernels_are_clean_under_address_sanitizer(sanitized):
    assert "heap-buffer-overflow" in sanitized("-c", OVERRUN).stderr
    checks = HERE / "test_conformance.py", HERE / "test_native.py"
    done = sanitized(
        "-m",
        "pytest",
        "-qxs",
        "-m",
        "slow or not slow",
        *checks,
        "-k",
        "(agrees and NativeKernels) or product or threads",
    )
    assert done.returncode == 0, done.stdout + done.stderr
