"""Records what it takes to repeat a result: versions, device, seed, commit, models, kernels and workload."""

import datetime
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specbench.config import CONF_DIR, PACKAGE_DIR
from specbench.decode.combinator import drafters_in
from specbench.decode.contracts import Proposer, Target
from specbench.proposers.counting import Counting
from specbench.system.fit import default_devices

if TYPE_CHECKING:  # `environment` also serves where only JAX is installed
    from specbench.cli.components import Components
    from specbench.cli.job import Job
    from specbench.workloads.load import Workload

_PACKAGES = ("specbench", "jax", "jaxlib", "numpy", "hydra-core", "transformers", "tokenizers")
_CHECKOUT = PACKAGE_DIR.parent


def provenance(
    job: "Job",
    target: Target | None = None,
    draft: Target | None = None,
    workload: "Workload | None" = None,
    proposer: Proposer | None = None,
) -> dict[str, Any]:
    """Describes the models and the workload that a result came from. The proposer must be attached."""
    models: dict[str, Any] = {
        role: {"name": model.name, "revision": model.revision, "kernels": model.kernels}
        for role, model in (("target", target), ("draft", draft))
        if model is not None
    }
    return {
        **environment(),
        "seed": job.config["seed"],
        "choices": job.choices,
        **models,
        "heads": _heads(proposer) if proposer else [],
        "ngram_kernels": _ngram_kernels(proposer) if proposer else None,
        "workload": workload and {"name": workload.name, "sha256": workload.sha256},
        "input_sha256": job.input_hashes(workload),
    }


def _heads(proposer: Proposer) -> list[dict[str, Any]]:
    """Lists where each drafter's weights came from, if it says so."""
    origins = (each.origin for each in drafters_in(proposer))
    return [json.loads(json.dumps(each, default=str)) for each in origins if isinstance(each, dict)]


def _ngram_kernels(proposer: Proposer) -> str | None:
    forms = {each.ngram_kernels for each in drafters_in(proposer) if isinstance(each, Counting)}
    return " and ".join(sorted(filter(None, forms))) or None


def circumstances(job: "Job", parts: "Components", proposer: Proposer) -> dict[str, Any]:
    """Gives what must stay as it is, beside the config, for two stretches of work to make one run."""
    described = provenance(job, parts.target, parts.draft, proposer=proposer)
    return {key: described.get(key) for key in ("versions", "device", "target", "draft", "heads")} | {
        "form of the n-gram kernels": described["ngram_kernels"],
        "tokenised prompts' hash": _digest(each.prompt_ids.tobytes() for each in parts.workload.requests),
        "specbench code's hash": code_state()["code_sha256"],
    }


@functools.cache
def code_state() -> dict[str, Any]:
    """The code is read once, at a process's first job: what is edited later is not what runs."""
    return _commit() | {"code_sha256": code_hash(PACKAGE_DIR, CONF_DIR)}


def code_hash(package: Path, presets: Path) -> str:
    """Hashes every file, whatever its language, but for what Python and editors leave beside them."""
    files = {
        (prefix / path.relative_to(root)).as_posix(): path
        for prefix, root in ((Path(), package), (Path("conf"), presets))  # where a wheel has them
        for path in root.rglob("[!.]*[!~]")
        if path.is_file() and path.parent.name != "__pycache__"
    }
    return _digest(part for name in sorted(files) for part in (os.fsencode(name), files[name].read_bytes()))


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def environment() -> dict[str, Any]:
    (device,) = default_devices()
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
        "device": {
            "platform": device.platform,
            "kind": _processor() if device.platform == "cpu" else device.device_kind,
            "count": device.client.device_count(),
            "cpu_cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        },
        **code_state(),
    }


@functools.cache
def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _commit() -> dict[str, Any]:
    """Finds specbench's own commit in its checkout, or in the git URL that it was installed from."""

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], cwd=_CHECKOUT, capture_output=True, text=True, check=True
        ).stdout

    try:
        if (_CHECKOUT / ".git").exists():
            changes = git("--no-optional-locks", "status", "--porcelain", "--", "specbench", "conf")
            return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(changes)}
        origin = json.loads(importlib.metadata.distribution("specbench").read_text("direct_url.json") or "{}")
        return {"commit": origin.get("vcs_info", {}).get("commit_id"), "dirty": None}
    except (OSError, subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError):
        return {"commit": None, "dirty": None}
