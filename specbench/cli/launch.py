"""Runs one composed config: alone, or as a job of a sweep, in whatever process a launcher chose."""

import contextlib
import dataclasses
import functools
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specbench.cli.sweep import Note, Sweep
from specbench.cli.tracking import Tracker, check_tracking
from specbench.config import CONF_DIR, check_keys, named_files
from specbench.errors import BAD_INPUT, InputError
from specbench.migration import migrate, migrate_components
from specbench.results.folder import RunFolder, new_folder
from specbench.results.names import PARTS, folder_stem
from specbench.system import credentials
from specbench.system.locks import locked
from specbench.system.terminal import complain, say

if TYPE_CHECKING:
    from specbench.cli.job import Job, Shared, Task
    from specbench.workloads.load import Workload

RESULTS = Path("results")
_USERS_ERRORS = (InputError, OmegaConfBaseException)
FindTask = Callable[[str], "Task"]


def run_job(composed: DictConfig, launch: str, find_task: FindTask, owns_process: bool) -> int:
    """Runs the job and gives its exit status. `launch` names this start of the command."""
    with plain_warnings():
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return _run_in_sweep(composed, launch, find_task, owns_process)
        try:
            with _job(composed, owns_process) as job:
                task = find_task(job.config["task"])
                return _run_task(task, job, lambda name: output_folder(job.config["output_dir"], name))
        except _USERS_ERRORS as error:  # Hydra would add a line of its own
            complain(f"Error: {error}")
            return BAD_INPUT
        except Exception:
            if (report := traceback.format_exc()) == credentials.scrubbed(report):
                raise
            complain(report)  # Python would print the credential in it
            return BAD_INPUT


def output_folder(output_dir: Any, method: str | None = None) -> Path:
    _check_folder("output_dir", output_dir)
    if output_dir is None:
        return new_folder(RESULTS, method and folder_stem(method))
    return Path(os.path.expanduser(str(output_dir)))


def _check_folder(key: str, value: Any) -> None:
    if isinstance(value, list | dict | ListConfig | DictConfig) or not str(value).strip():
        raise InputError(f"{key} is {value!r}; name one folder, or leave it unset.")


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(f"Warning: {message}")
        yield


@functools.lru_cache(maxsize=1)
def shared_in(launch: str) -> "Shared":
    from specbench.cli.job import Shared

    return Shared()


def _run_in_sweep(composed: DictConfig, launch: str, find_task: FindTask, owns_process: bool) -> int:
    hydra = HydraConfig.get()
    sweep = Sweep(Path(hydra.sweep.dir))
    overrides: Any = OmegaConf.to_container(hydra.overrides.task)  # type: ignore[arg-type]
    note = Note(launch, hydra.job.num, " ".join(map(credentials.masked_override, overrides)))
    say(f"Job {note.number}: {note.overrides}")
    try:
        sweep.write(note)
        with _job(composed, owns_process, shared_in(launch)) as job:
            status, skipped = _run_unless_finished(find_task(job.config["task"]), job, sweep)
        note = dataclasses.replace(note, status=status, error=None, skipped=skipped)
    except BrokenPipeError:
        raise
    except _USERS_ERRORS as error:
        complain(f"Error: {error}")
        note = dataclasses.replace(note, error=credentials.scrubbed(str(error)))
    except Exception as error:  # a fault in one component must not cost the other jobs
        complain(traceback.format_exc())
        note = dataclasses.replace(note, error=credentials.scrubbed(f"{type(error).__name__}: {error}"))
    sweep.write(note)
    return note.status


def _run_unless_finished(task: "Task", job: "Job", sweep: Sweep) -> tuple[int, bool]:
    from specbench.cli.components import load_inputs

    if job.config["output_dir"] is not None and output_folder(job.config["output_dir"]) != sweep.folder:
        raise InputError("output_dir differs between jobs; give the sweep one, and each job gets a folder.")
    if job.pipes:
        job = dataclasses.replace(job, piped=load_inputs(job, job.pipes.get("audit.trace"))[-1])
    saved, presets = job.saved_config(job.piped), " ".join(filter(None, map(job.preset_name, PARTS)))
    path = saved.folder_in(sweep.folder, presets, _choices().values())
    if path and task.kind and RunFolder(path, task.kind.files).is_finished:
        with contextlib.suppress(InputError):  # claiming the folder decides whether it may be done again
            status = task.kind.status(task.kind.read(path).content)
            task.check_finished(job, path)
            say(f"Skipped: {path} is finished.")
            return status, True

    def place(name: str) -> Path:
        return path or sweep.folder / f"{folder_stem(name)}-{saved.digest(presets)}"

    return _run_task(task, job, place, sweep.folder.resolve().name), False


@contextlib.contextmanager
def _job(composed: DictConfig, owns_process: bool, shared: "Shared | None" = None) -> Iterator["Job"]:
    """Yields the checked job, with JAX set to the device that it runs on."""
    config, variables = _resolved(composed), credentials.variables_in(OmegaConf.to_container(composed))
    credentials.remember(config, variables)
    _refuse_hidden_presets()
    config = migrate_components(config) if _choices() else migrate(config)  # a stored one has no presets
    check_keys(config)
    for key in ("output_dir", "profiler_dir"):
        _check_folder(key, config[key])
    from specbench.cli.job import Job  # only now, so that a mistyped key need not wait for JAX
    from specbench.cli.runtime import placed

    with placed(config, owns_process):
        yield dataclasses.replace(Job.of(config, _kept_choices(), shared), variables=variables)


def _resolved(composed: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(composed, resolve=True)
    except OmegaConfBaseException as error:
        if not (unset := re.search(r"Environment variable '(\w+)' not found", str(error))):
            raise
        raise InputError(
            f"{error.full_key} needs the environment variable {unset[1]}, which is not set; export it, or "
            f"add {error.full_key}=... to the command. A saved config holds no credential."
        ) from None


def _refuse_hidden_presets() -> None:
    """Hydra silently prefers a built-in preset to a user's file of the same name."""
    sources = HydraConfig.get().runtime.config_sources
    first, *others = (Path(source.path) for source in sources if source.schema == "file")
    for group, name in _choices().items():
        preset = Path(group.partition("@")[0], f"{name}.yaml")
        for hidden in (folder / preset for folder in others if first == CONF_DIR):
            if hidden.is_file() and (first / preset).is_file() and not hidden.samefile(first / preset):
                raise InputError(f"{hidden} would be ignored, since a built-in has its name; rename it.")


def _choices() -> dict[str, str]:
    chosen = HydraConfig.get().runtime.choices
    return {group: name for group, name in chosen.items() if name and not group.startswith("hydra/")}


def _kept_choices() -> dict[str, str]:
    """Leaves out a preset whose class the command replaced, as `proposer=none` under a user's own."""
    keys = {each.partition("=")[0].lstrip("+") for each in HydraConfig.get().overrides.task}
    return {group: name for group, name in _choices().items() if f"{group}._target_" not in keys}


def _with_memory_locked(job: "Job", held: contextlib.ExitStack) -> "Job":
    import jax

    from specbench.cli.inputs import input_hashes

    files = {key: path for key, path in named_files(job.config) if key.endswith(".memory")}
    if job.in_sweep or not files or jax.process_index() > 0:
        return job
    for key, path in files.items():
        held.enter_context(locked(path, key))
    # Another run may have saved since the job was made.
    return dataclasses.replace(job, file_hashes=input_hashes(job.config))


def _run_task(task: "Task", job: "Job", place: Callable[[str], Path], sweep_name: str | None = None) -> int:
    from specbench.cli.provenance import code_state
    from specbench.cli.runtime import configure_jax, profiler_trace
    from specbench.system.fit import out_of_memory

    config, held, folder, tracker = job.config, contextlib.ExitStack(), None, None

    def claim(job: "Job", workload: "Workload | None", method: str | None = None) -> RunFolder:
        nonlocal folder, tracker
        assert task.kind, "a task that claims a folder has a kind of result"
        path = place(credentials.scrubbed(method or config["task"]))
        tracker = Tracker(path, task.kind, credentials.scrubbed(config["wandb"]), sweep_name)
        wanted = RunFolder(tracker.folder, task.kind.files, tracker.extend)
        text = job.saved_config(workload).text_for(wanted)
        task.kind.check_replacing(wanted, text)
        folder = held.enter_context(wanted.claimed(text))
        return folder

    check_tracking(config["wandb"])
    code_state()
    configure_jax(config)
    with held, profiler_trace(config["profiler_dir"]):
        try:
            status = task.run(_with_memory_locked(job, held) if task.saves_memory else job, claim)
        except (Exception, KeyboardInterrupt) as error:
            if tracker:
                tracker.close()
            if folder and folder.has_progress and not job.in_sweep:
                complain(f"The finished work is kept. To go on from it, set output_dir={folder.path}")
            if isinstance(error, Exception) and (message := out_of_memory(error)):
                raise InputError(message) from error
            raise
    if tracker and folder and folder.is_finished:
        tracker.finish()
    return status
