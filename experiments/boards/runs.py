"""What all boards need: a run that is made only once, and a record of where its figures come from."""

import json
import re
import sys
from pathlib import Path

import pandas as pd

import specbench
from specbench.__main__ import main

HEADS = ("eagle3", "dflash", "dspark")
TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEPT_PROVENANCE = ("time", "versions", "device", "commit", "dirty", "target", "draft")


def command(*keys: str) -> None:
    if main(list(keys)):
        sys.exit(1)


def run(experiment: str, overrides: list[str], folder: Path, jobs: int = 1) -> pd.DataFrame:
    """Runs even one job as a sweep, so that it is skipped if it is finished."""
    command("-m", f"+experiment={experiment}", *overrides, f"output_dir={folder}")
    if len(frame := specbench.load_results(folder)) != jobs:
        sys.exit(f"{folder} also holds a run with other settings; move it away.")
    return frame


def folder_name(*parts: object) -> str:
    return "_".join(re.findall(r"\w+", " ".join(map(str, parts))))


def write_provenance(frame: pd.DataFrame, path: Path) -> None:
    """Without paths, which are the publisher's own."""
    described = {
        label: {key: found[key] for key in KEPT_PROVENANCE if key in found}
        | {"workload_sha256": found["workload"]["sha256"], "tokens": tokens}
        for label, found, tokens in zip(frame.label, frame.provenance, frame.tokens, strict=True)
    }
    lines = (f" {json.dumps(label)}: {json.dumps(each)}" for label, each in described.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
