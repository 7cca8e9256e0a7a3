"""A job is a checked config, with nothing loaded and no folder yet. A task is what is done with one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from specbench.assembly import LIMITS
from specbench.cli.cost_source import TIMED_TRACE
from specbench.cli.inputs import input_hashes
from specbench.cli.saved_config import SavedConfig
from specbench.config import Config, build, named_files, unshaping_defaults
from specbench.decode.contracts import Target
from specbench.decode.foreign import adopt
from specbench.errors import InputError, require_int
from specbench.results.folder import RunFolder
from specbench.results.kind import Kind
from specbench.results.names import naming_preset
from specbench.sampling.settings import Sampling
from specbench.system.credentials import fingerprints, withheld
from specbench.system.fit import default_devices
from specbench.workloads.load import Workload
from specbench.workloads.settings import WorkloadSettings

_TRACE = "specbench.targets.trace.Trace.of"
_DEFAULT_DRAFT = "specbench.targets.markov.markov_draft"


class Shared:
    """The jobs of a sweep share their models within one process, and JAX shares their compiled programs."""

    def __init__(self) -> None:
        self._models: dict[str, tuple[Any, Target]] = {}

    def model(self, role: str, node: Config, offered: Mapping[str, Callable[[], Any]]) -> Target:
        """Only the latest target and draft are kept, so a sweep needs no more memory than its largest job."""
        key = repr((node, input_hashes({role: node}))), default_devices()
        if role in self._models and self._models[role][0] == key:
            return self._models[role][1]
        self._models.pop(role, None)
        supplies = {name: functools.cache(supply) for name, supply in offered.items()}
        model = adopt(build(role, node, supplies), Target)
        if not any(each.cache_info().currsize for each in supplies.values()):  # else its keys do not fix it
            self._models[role] = key, model
        return model


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    choices: dict[str, str]  # the presets that the config was composed of
    sampling: Sampling
    workload_settings: WorkloadSettings
    file_hashes: dict[str, str]  # of the files and classes that the config names, as they were before the run
    pipes: dict[str, str]  # the keys that name a pipe for the workload, and its path
    shared: Shared
    in_sweep: bool
    piped: Workload | None = None  # what a sweep had to read, to name the job's folder
    variables: frozenset[str] = frozenset()  # of the environment, which the config read

    @staticmethod
    def of(config: Config, choices: dict[str, str], shared: Shared | None = None) -> "Job":
        """Checks what is cheap to check. `shared` is given in a sweep."""
        for key, bounds in {**LIMITS, "seed": (0, None)}.items():
            if config[key] is not None:
                require_int(key, config[key], *bounds)
        if config["target"]["_target_"] == TIMED_TRACE and config["task"] not in ("decode", "preview"):
            raise InputError(
                f"target=timed_trace measures a decode, and does not serve task={config['task']}. Use "
                "target=trace for a replay, or target=random for a model's shape."
            )
        settings = Sampling(**config["sampling"]), WorkloadSettings(**config["workload"])
        pipes = {
            key: str(path)
            for key, path in named_files(config)
            if key in ("workload.path", "audit.trace", "audit.against") and path.is_fifo()
        }
        return Job(config, choices, *settings, input_hashes(config), pipes, shared or Shared(), bool(shared))

    @property
    def replays(self) -> bool:
        return self.config["target"]["_target_"] == _TRACE or self.is_timed_trace

    @property
    def is_timed_trace(self) -> bool:
        return self.config["target"]["_target_"] == TIMED_TRACE

    @property
    def has_draft(self) -> bool:
        return self.config["draft"]["_target_"] != _DEFAULT_DRAFT

    def preset_name(self, group: str) -> str | None:
        """Gives the name that a preset gives the proposer or the verifier, in place of its class's."""
        return naming_preset(group, self.choices.get(group))

    def input_hashes(self, workload: Workload | None) -> dict[str, str]:
        """A pipe can be read only once, so it is known by the hash of its rows."""
        return self.file_hashes | (dict.fromkeys(self.pipes, workload.sha256) if workload else {})

    def saved_config(self, workload: Workload | None) -> SavedConfig:
        # The bias is stored by value, so that two biases from one path are told apart.
        sampling = self.config["sampling"] | {"logit_bias": self.sampling.logit_bias}
        config = self.config | {"sampling": sampling} | unshaping_defaults()
        hashes = self.input_hashes(workload) | fingerprints(config, self.variables)
        return SavedConfig(withheld(config, self.variables), hashes)


class Claim(Protocol):
    def __call__(self, job: Job, workload: Workload | None, method: str | None = None) -> RunFolder:
        """Saves a job's config in its folder, and holds that against other processes until the task ends.

        A task calls it once: when its input has been checked, and before the long work. A new
        folder is named after `method`, or else after the task.
        """


@dataclasses.dataclass(frozen=True)
class Task:
    """Each `tasks/NAME.py` offers one of these as `TASK`."""

    run: Callable[[Job, Claim], int]  # gives the exit status
    kind: Kind | None = None  # of the result in its folder, if it has one
    saves_memory: bool = False  # outside a sweep
    check_finished: Callable[[Job, Path], None] = lambda job, folder: None  # what a report would not read
