"""Caveats say what a reader must know before quoting a run. None of them quotes a prompt."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from specbench.decode.intervals import LEAST_UNITS
from specbench.decode.questions import as_bytes
from specbench.decode.requests import Generation

SLACK = 1.05  # noise may put a speedup this far over its ceiling
MANY_COPIES, MANY_SEEN = 0.1, 0.02  # of the rows


def merged(*caveats: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(sentence for each in caveats for sentence in each))


def of_figures(summary: Mapping[str, Any]) -> Iterator[str]:
    """Gives the caveats that follow from a summary, or from any part of one."""
    parts = summary.get("by_category") or {}
    if summary.get("timing_failed"):
        yield (
            "No speedup is given: the timing was disturbed, and came out far above what the rounds allow. "
            "Run it again on a quiet machine."
        )
    elif _exceeds(summary, ceiling := _ceiling(summary)):
        yield (
            f"The measured speedup is more than its rounds allow, which is {ceiling:.2f}x: the rest is noise "
            "in the timing. More prompts or a quiet machine lessen it."
        )
    elif names := [name for name, part in parts.items() if _exceeds(part, part.get("tokens_per_round"))]:
        yield (
            f"The measured speedup is more than its rounds allow in {len(names)} of {len(parts)} categories, "
            "whose timing was disturbed or too short."
        )
    yield from of_count(summary.get("questions", LEAST_UNITS))
    yield from of_rows(*(summary.get(key) for key in ("retokenized", "skipped", "truncated")))


def without_impossible_speedup(summary: dict[str, Any]) -> dict[str, Any]:
    """Withholds the speedups of a run whose whole interval lies above what its rounds allow."""
    interval, ceiling = summary["speedup_ci"], _ceiling(summary)
    if not (interval and ceiling and interval[0] > SLACK * ceiling):
        return summary
    nothing = dict.fromkeys(("speedup", "speedup_ci"))
    parts = {name: part | nothing for name, part in summary["by_category"].items()}
    return summary | nothing | {"by_category": parts, "timing_failed": True}


def of_rows(retokenized: int | None, skipped: int | None, truncated: int | None) -> Iterator[str]:
    if retokenized:
        yield (
            f"Responses that came as text were re-tokenised ({retokenized} of them), so their ids may differ "
            "from those that the model wrote. Record token ids to be exact."
        )
    if skipped:
        yield f"{skipped} over-long prompts or broken rows were skipped."
    if truncated:
        yield f"{truncated} over-long prompts were truncated."


def of_count(questions: int) -> Iterator[str]:
    if questions < LEAST_UNITS:
        yield (
            f"Too few questions for an interval or a conclusion: {questions}, and it takes {LEAST_UNITS}. "
            "Turns, repeats and copies count once."
        )


def _ceiling(summary: Mapping[str, Any]) -> float | None:
    """Gives the speedup if drafts and wide passes were free. In a batch it is not the acceptance length."""
    plain = summary.get("baseline") or {}
    if all(totals.get(key) for totals in (summary, plain) for key in ("tokens", "passes")):
        return (summary["tokens"] / summary["passes"]) / (plain["tokens"] / plain["passes"])
    return summary.get("tokens_per_round")


def _exceeds(totals: Mapping[str, Any], ceiling: float | None) -> bool:
    return bool(ceiling and (totals.get("speedup") or 0) > SLACK * ceiling)


def of_repetition(
    generations: Sequence[Generation], seen_share: float, leaks: str, with_seen: float | None = None
) -> Iterator[str]:
    """A repeat that the run was asked for is no copy, and never reads the cache of another."""
    prompts = [
        as_bytes(each.request.prompt_ids) for each in generations if each.repeat == generations[0].repeat
    ]
    seen = f"{seen_share:.1%} of the requests gave an answer that the proposer had seen before."
    if leaks == "allow":
        yield "With leaks=allow, the figures include any gain from known answers." + f" {seen}" * (
            seen_share > 0
        )
    elif seen_share >= MANY_SEEN:
        length = f", for an acceptance length of {with_seen:.3f}" if with_seen else ""
        yield f"{seen} The figures leave out its gain from that; leaks=allow counts it{length}."
    elif (copies := len(prompts) - len(set(prompts))) >= MANY_COPIES * len(prompts):
        yield (
            f"Many rows are the same text: {copies} of {len(prompts)} repeat an earlier row's prompt. They "
            "weigh on the averages, and count once in the intervals."
        )
