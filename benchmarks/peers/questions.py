"""The Spec-Bench questions that are timed, and the others on which settings are chosen."""

import collections
import itertools
from typing import NamedTuple

from specbench.pretrained.tokenizer import load_tokenizer
from specbench.workloads.load import WorkloadSettings, load_workload
from specbench.workloads.selection import spec_bench_task


class Question(NamedTuple):
    id: int
    task: str
    prompt: list[int]


def choose_questions(path: str, model: str, count: int, timed: bool) -> list[Question]:
    """Picks first turns, evenly spread over each task, with the tasks in turn.

    The timed ones have even numbers, and settings are chosen on odd ones.
    """
    settings = WorkloadSettings(path=path)
    workload = load_workload(settings, tokenizer=load_tokenizer(model), vocab_size=None, replay=False)
    tasks = collections.defaultdict(list)
    for request in workload.requests:
        question = Question(int(request.id), spec_bench_task(request.category), request.prompt_ids.tolist())
        if (question.id % 2 == 0) == timed:
            tasks[question.task].append(question)
    each = -(-count // len(tasks))
    spread = [[task[place * len(task) // each] for task in tasks.values()] for place in range(each)]
    return list(itertools.chain(*spread))[:count]


def running_text(questions: list[Question]) -> list[int]:
    """Joins the questions into one text, from which prompts of an exact length are cut."""
    return [token for question in questions for token in question.prompt]
