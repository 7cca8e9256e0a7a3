"""Compiles C++ kernels with the system's compiler, keeps the library on disk, and hands it to XLA."""

import ctypes
import dataclasses
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jaxlib

from specbench.errors import InputError
from specbench.system.files import atomic_write, cache_folder

# The fastest first: the compiler's macros that show one, and the flags that choose it.
INSTRUCTION_SETS = {
    "amx_bf16": (
        ("__AMX_BF16__", "__AVX512BF16__", "__AVX512BW__"),
        ("-mamx-tile", "-mamx-bf16", "-mavx512bf16", "-mavx512bw", "-mfma"),
    ),
    "avx512_bf16": (("__AVX512BF16__", "__AVX512BW__"), ("-mavx512bf16", "-mavx512bw", "-mfma")),
    "avx512": (("__AVX512BW__",), ("-mavx512bw", "-mfma")),
    "avx2": (("__AVX2__", "__FMA__"), ("-mavx2", "-mfma")),
    "portable": ((), ()),
}
_FLAGS = (
    *("-std=c++17", "-O3", "-DNDEBUG", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
)


@dataclasses.dataclass(frozen=True)
class Sources:
    """A library is built from `kernels.cc` in `folder`, which exports `specbench_NAME` for each kernel."""

    folder: Path
    kernels: tuple[str, ...]
    flags: tuple[str, ...] = ()
    includes: tuple[Path, ...] = ()  # other folders whose headers it reads


class BuildError(Exception):
    """The library cannot be built or loaded on this machine."""


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Lists the instruction sets that both this CPU and the compiler know, the fastest first."""
    own_cpu = ["-march=native"] if platform.machine() == "x86_64" else []
    macros = _compiler(*own_cpu, "-dM", "-E", "-x", "c++", os.devnull).split()
    known = [name for name, (needs, _) in INSTRUCTION_SETS.items() if set(needs) <= set(macros)]
    return tuple(name for name in known if name != "amx_bf16" or _matrix_registers_granted())


def _matrix_registers_granted() -> bool:
    """Linux kills a process that uses AMX without asking first."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return (
        sys.platform == "linux" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0
    )


@functools.cache
def register(sources: Sources, instructions: str) -> dict[str, str]:
    """Loads the library for one of `instruction_sets()`, and returns XLA's name for each kernel."""
    path = library_file(sources, instructions)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"{path} does not load, and may be deleted: {error}") from error
    names = {kernel: f"specbench_{kernel}_{instructions}" for kernel in sources.kernels}
    for kernel, name in names.items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[f"specbench_{kernel}"]), platform="cpu")
    return names


def library_file(sources: Sources, instructions: str) -> Path:
    """Builds the library unless it is on disk. Jobs that start together never see a half-written file."""
    flags, main = (*_FLAGS, *sources.flags, *INSTRUCTION_SETS[instructions][1]), sources.folder / "kernels.cc"
    headers = [path for folder in (sources.folder, *sources.includes) for path in folder.glob("*.h")]
    texts = [path.read_bytes() for path in sorted([*headers, main])]
    system = platform.machine(), platform.libc_ver(), jaxlib.__version__, _command(), _compiler("--version")
    digest = hashlib.sha256(repr((texts, flags, system)).encode()).hexdigest()
    path = cache_folder() / "kernels" / f"{instructions}-{digest[:16]}.so"
    if not os.path.exists(path):
        try:
            with atomic_write(path) as file, tempfile.TemporaryDirectory() as folder:
                built = Path(folder, path.name)
                includes = (f"-I{each}" for each in (jax.ffi.include_dir(), *sources.includes))
                _compiler(*flags, *includes, str(main), "-o", str(built))
                file.write(built.read_bytes())
        except InputError as error:
            raise BuildError(f"{path.parent} cannot be written; XDG_CACHE_HOME moves it") from error
    return path


def _command() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _compiler(*arguments: str) -> str:
    try:
        command = _command()
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise BuildError(f"there is no C++ compiler {os.environ.get('CXX') or 'c++'!r}") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        raise BuildError(
            f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[-1])}"
        )
    return done.stdout
