"""Judges the heads of +experiment=train on Spec-Bench, alone and as a source of `blend`.

    python experiments/heads.py HEADS [--questions question.jsonl]

HEADS holds the trainings `eagle3`, `dflash` and `dspark`. A run that is finished is not made again.
"""

import argparse
import json
import shutil
from pathlib import Path

import pandas as pd
from boards.runs import HEADS, command, folder_name, run

import specbench

SHORT_TASKS = ("mt_bench", "translation", "qa", "math_reasoning")
ALONE, TOGETHER = ("eagle3, tree of 8", "blend, tree of 8"), "blend + eagle3, tree of 8"
BUDGET = ("weights", "answer_tokens", "trained_tokens", "steps", "best_step", "settings", "curve", "caveats")


def entries(heads: Path, corpus: Path) -> dict[str, list[str]]:
    """The head's own tree has the shape that `blend` gives it."""
    chains = {name: [f"proposer={name}", f"proposer.checkpoint={heads / name / 'drafter'}"] for name in HEADS}
    blend = ["proposer=blend", f"proposer.corpus={corpus}", "draft_len=8"]
    guide = ["proposer@proposer.drafter=eagle3", f"proposer.drafter.checkpoint={heads / 'eagle3/drafter'}"]
    return {f"{name}, chain of 4": keys for name, keys in chains.items()} | {
        ALONE[0]: [*chains["eagle3"], "proposer.tree_width=4", "proposer.tree_depth=4", "draft_len=8"],
        ALONE[1]: blend,
        TOGETHER: [*blend, *guide],
    }


def judge(args: argparse.Namespace) -> dict[str, Path]:
    """Runs each entry, and gives its folder."""
    corpus, folders = args.runs / "answers.ngrams", {}
    if not corpus.exists():
        answers = args.answers or args.heads / "eagle3/answers.jsonl"
        model = "cache.tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct"
        command(
            "task=cache", f"cache.inputs={answers}", "cache.prompts=false", model, f"cache.output={corpus}"
        )
    questions = [f"workload.path={args.questions}"] if args.questions else []
    for label, keys in entries(args.heads, corpus).items():
        folders[label] = folder = args.runs / folder_name(label)
        run("judge_head", [*keys, *questions], folder)
    return folders


def on_short_prompts(by_task: dict[str, dict[str, float]]) -> float:
    tokens, rounds = (sum(by_task[task][key] for task in SHORT_TASKS) for key in ("tokens", "rounds"))
    return tokens / rounds


def publish(folders: dict[str, Path], args: argparse.Namespace) -> None:
    runs = [specbench.load_results(folder).assign(label=label) for label, folder in folders.items()]
    frame = pd.concat(runs, ignore_index=True)
    table = specbench.category_table(frame)
    table.insert(1, "short prompts", frame.by_task.map(on_short_prompts))
    specbench.write_table(table, args.output / "by_task")
    gains = {label: specbench.compare_runs(folders[label], folders[TOGETHER]).iloc[0] for label in ALONE}
    pd.DataFrame(gains).T.rename_axis("alone").to_csv(args.output / "gain_together.csv")
    trainings = {name: json.loads((args.heads / name / "training.json").read_bytes()) for name in HEADS}
    budgets = {name: {key: training[key] for key in BUDGET} for name, training in trainings.items()}
    for point in (point for budget in budgets.values() for point in budget["curve"]):
        del point["seconds"]  # heads may have shared the machine
    (args.output / "trainings.json").write_text(json.dumps(budgets, indent=1) + "\n")
    command("task=report", f"report.runs={args.heads}", f"output_dir={args.runs / 'report'}")
    curves = next((args.runs / "report").rglob("*training_tokens_per_round.png"))
    shutil.copy(curves, args.output / "curves.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("heads", type=Path)
    parser.add_argument("--questions", help="Spec-Bench's question.jsonl, if it cannot be fetched")
    parser.add_argument("--answers", help="the trace that they learned from, if HEADS/eagle3 lacks it")
    parser.add_argument("--runs", type=Path, default=Path("results/judged"))
    parser.add_argument("--output", type=Path, default=Path("results/published/heads"))
    args = parser.parse_args()
    publish(judge(args), args)
