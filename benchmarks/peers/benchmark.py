"""Times specbench and llama.cpp in turn, on the same prompts and cores.

    python benchmarks/peers/benchmark.py STAGE --questions question.jsonl --llama-cpp llama.cpp

passes       times plain decoding, prefill, and rounds of a fixed width
tune         chooses each engine's speculative settings, on other questions than the timed ones
speculation  times those settings on questions from all six Spec-Bench tasks

A stage saves after every pair. In the output, it replaces only its own results for the same model.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import stages
from questions import choose_questions
from ratios import FORMAT_VERSION, LLAMA, read_results, report, timed_modes
from worker import Worker

from specbench.cli.provenance import environment
from specbench.system.files import atomic_write

CAPACITY = 2048  # tokens of cache, for every engine


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=("passes", "tune", "speculation"))
    parser.add_argument("--questions", required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--llama-cpp", help="its source folder, which holds build/bin/llama-server")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=12, help="one question each, from the tasks in turn")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--kernels", nargs="*", default=["auto"], help="each target.kernels to time")
    parser.add_argument("--python", nargs="+", default=[], help="more interpreters, for another JAX")
    parser.add_argument("--checkout", type=Path, help="another checkout of specbench, such as a release")
    parser.add_argument("--skip", type=re.compile, help="a pattern of formats and drafters to leave out")
    parser.add_argument("--tuned-as", help="the engine whose settings serve one that tune has not seen")
    parser.add_argument("--output", type=Path, default=Path("results/peers.json"))
    return parser.parse_args()


def start_engines(options: argparse.Namespace, threads: int) -> stages.Engines:
    shared = {"model": options.model, "draft": options.draft, "capacity": CAPACITY}
    ours = [(sys.executable, kernels) for kernels in options.kernels]
    ours += [(python, "auto") for python in options.python]
    workers = [Worker(python, "engine_specbench.py", kernels=kernels, **shared) for python, kernels in ours]
    engines = {worker.version: worker for worker in workers}
    if options.checkout:
        other = Worker(sys.executable, "engine_specbench.py", options.checkout, kernels="auto", **shared)
        engines[f"{other.version}, in {options.checkout.resolve().name}"] = other
    if options.llama_cpp:
        shared |= {"source": options.llama_cpp, "threads": threads}
        engines[LLAMA] = Worker(sys.executable, "engine_llama_cpp.py", **shared)
    return engines


def vector_extensions() -> list[str]:
    """Lists the CPU's vector extensions, as Linux names them."""
    info = Path("/proc/cpuinfo")
    return sorted(
        {*re.findall(r"\b(?:avx|amx|fma|f16c|asimd|sve)\w*", info.read_text() if info.exists() else "")}
    )


def run_stage(options: argparse.Namespace, saved: dict[str, Any]) -> Iterator[None]:
    """Adds to `saved`, which is one model's part of the output."""
    machine = environment() | {"vector_extensions": vector_extensions()}
    engines = start_engines(options, machine["device"]["cpu_cores"])
    questions = choose_questions(options.questions, options.model, options.pairs, options.stage != "tune")
    tuned = saved.setdefault("tune", {})
    if options.stage == "tune":
        for name, engine in engines.items():
            for tuned[name] in stages.tune(engine, questions, options.new_tokens, options.skip):
                yield
        return
    for name in engines if options.tuned_as else ():
        tuned.setdefault(name, tuned[options.tuned_as] | {"tuned_as": options.tuned_as})
    if options.stage == "passes":
        stage = stages.passes(engines, questions, options.new_tokens, options.skip)
    elif untuned := engines.keys() - tuned.keys():
        sys.exit(f"{options.output} has no settings for {' and '.join(untuned)}; run the stage tune first.")
    else:
        chosen = {name: timed_modes(name, tuned[name]) for name in engines}
        stage = stages.speculation(engines, questions, options.new_tokens, chosen)
    versions = {name: engine.version for name, engine in engines.items()}
    for result in stage:
        saved[options.stage] = {"machine": machine, "engines": versions, **result}
        yield


def save(results: dict[str, Any], path: Path) -> None:
    """Writes JSON with each list of numbers or words on one line."""
    text = re.sub(
        r"\[\n[^][{}]*]", lambda flat: json.dumps(json.loads(flat[0])), json.dumps(results, indent=1)
    )
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode())


def main() -> None:
    options = parse_arguments()
    empty = {"format_version": FORMAT_VERSION, "models": {}}
    results = read_results(options.output) if options.output.exists() else empty
    for step, _ in enumerate(run_stage(options, results["models"].setdefault(options.model, {})), 1):
        save(results, options.output)
        print(f"{options.stage}: saved step {step}", flush=True)
    report(results)


if __name__ == "__main__":
    main()
