"""`task=preview` shows the first requests as the target would get them, and the counts. It loads no model."""

from typing import Any

from specbench.cli.components import load_target
from specbench.cli.job import Claim, Job, Task
from specbench.decode.questions import as_bytes, questions_of
from specbench.decode.requests import Request, Tokens
from specbench.errors import require_int
from specbench.pretrained.tokenizer import Tokenizer, load_tokenizer
from specbench.report.cells import show_caveats
from specbench.system.terminal import say
from specbench.targets.transformer.load import context_limit, describe
from specbench.workloads.load import load_workload


def run(job: Job, claim: Claim) -> int:
    shown = require_int("preview.requests", job.config["preview"]["requests"], 0)
    settings, target = job.workload_settings, job.config["target"]
    tokenizer, bounds = _of_checkpoint(target) if target["_target_"].endswith(".load_hf") else (None, {})
    tokenizer = load_tokenizer(settings.tokenizer) if settings.tokenizer else tokenizer
    if not (bounds or tokenizer or settings.path or settings.url or job.replays):  # a mock's own prompts
        mock = load_target(job)
        bounds = {"vocab_size": mock.vocab_size, "max_context": mock.max_context}
    workload = load_workload(
        settings,
        tokenizer=tokenizer,
        vocab_size=bounds.get("vocab_size"),
        max_context=bounds.get("max_context"),
        replay=job.replays,
        responses=not bounds,  # a model would not read them
        leaks=None if bounds else job.config["leaks"],
        max_new_tokens=job.config["max_new_tokens"],
    )
    requests = workload.requests
    for request in requests[:shown]:
        _show(request, tokenizer)
    counts = {
        "requests": len(requests),
        "later turns, which depend on the model's answers": sum(each.turns - 1 for each in requests),
        "questions": questions_of(requests).max() + 1,
        "copies of an earlier prompt": len(requests) - len({as_bytes(each.prompt_ids) for each in requests}),
    }
    say(
        f"{workload.name}: " + "; ".join(f"{count:,} {what}" for what, count in counts.items() if count) + "."
    )
    for part in ("prompt", "response"):
        if lengths := [len(ids) for each in requests if (ids := getattr(each, f"{part}_ids")) is not None]:
            say(f"{sum(lengths):,} {part} tokens, from {min(lengths):,} to {max(lengths):,} a request.")
    if shown and not tokenizer and settings.path:
        say("To see the token ids as text, add workload.tokenizer=MODEL.")
    show_caveats(workload.all_caveats)
    return 0


def _of_checkpoint(target: dict[str, Any]) -> tuple[Tokenizer | None, dict[str, int | None]]:
    """Reads a checkpoint's tokenizer and bounds from its small files."""
    name = target["name"]
    arch, _, described = describe(name, target["revision"])
    longest = context_limit(target["max_context"], arch, name)
    tokenizer = load_tokenizer(name, described.revision, optional=True)
    return tokenizer, {"vocab_size": arch.vocab_size, "max_context": longest}


def _show(request: Request, tokenizer: Tokenizer | None) -> None:
    def text(ids: Tokens) -> str:
        return tokenizer.decode(ids, special_tokens=True) if tokenizer else str(ids.tolist())

    later = f"; {request.later.turns} more will follow the model's answer" if request.later else ""
    say(f"--- {request.label}, id {request.id}, turn {request.turn}{later}")
    say(f"--- prompt, {len(request.prompt_ids):,} tokens:\n{text(request.prompt_ids)}")
    if request.response_ids is not None:
        say(f"--- response, {len(request.response_ids):,} tokens:\n{text(request.response_ids)}")
    say("")


TASK = Task(run)
