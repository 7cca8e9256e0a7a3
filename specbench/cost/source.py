"""A cost model gives the seconds of each network's pass, and of its prefill."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from jaxtyping import Float

from specbench.decode.contracts import Drafting, Target
from specbench.errors import InputError, require_int, require_number

if TYPE_CHECKING:
    from specbench.cost.heads import HeadShape
    from specbench.cost.sizes import Sizes

CHOICES = "cost.profile=FILE, cost.calibration=FILE, a device such as cost=h100, or a ratio like cost.c=0.05"

BOUND = "ideal"  # This engine adds no time, and its kernels run at the device's peak rates.
Numbers = Float[np.ndarray, "*points"]


@dataclasses.dataclass(frozen=True)
class Held:
    """Says how many tokens of context a batch holds during each pass."""

    longest: Numbers
    mean: Numbers  # The mean is over all batch slots, the idle ones too.
    capacity: int  # Each slot has room for this many.


class ModelCost:
    # An engine packs its requests' tokens into a pass. Our own loop pads every batch slot to the widest.
    packs_rows: ClassVar[bool] = False

    def pass_s(self, rows: Any, width: int, tokens: Numbers, held: Held) -> Numbers:
        """Prices passes compiled for the query length `width`.

        `tokens` counts the real tokens of the widest row. If it packs rows, that is their mean instead, and
        `rows` may differ from pass to pass.
        """
        raise NotImplementedError

    def prefill_s(self, tokens: Numbers) -> Numbers:
        raise NotImplementedError

    def admitted_s(self, prompts: np.ndarray, steps: np.ndarray) -> float:
        """Prices all the prefill of our own loop, which admits prompts of these lengths at these steps."""
        return float(np.sum(self.prefill_s(prompts)))

    def shared_prefill_s(self, prompts: Any, tokens: Numbers, context: Numbers) -> Numbers:
        """If it packs rows, prices prompts of `tokens` in all, which follow `context` tokens on average."""
        raise NotImplementedError

    def scheduled(self, drafting: Drafting) -> Drafting:
        """Gives the passes in which this network would write the draft that a proposer declares."""
        return drafting

    def check_model(self, model: Target) -> None:
        """Refuses a model that it does not describe."""

    def check_range(self, rows: int, width: int, context: int) -> list[str]:
        """Refuses sizes that it knows nothing about. Gives the caveats of its prices for the others."""
        return []

    def covers(self, rows: int | None, width: int) -> bool:
        """Says whether these sizes need no extrapolation."""
        return True

    def for_drafter(self, drafting: Drafting) -> "ModelCost | None":
        """Gives the cost of a drafter's network on this device, if its declaration is enough to say."""
        return None

    @property
    def pays_for_longest(self) -> bool:
        """Says whether a pass's time follows the longest row's context, and not the rows' mean."""
        return False

    @property
    def weight_memory(self) -> float:
        """The weights take this many bytes on each device, or 0 if that is not known."""
        return 0.0

    def row_memory(self, context: Numbers, width: int) -> Numbers:
        """Gives a request's bytes on each device: its KV cache, and recurrent states for `width` tokens."""
        return np.zeros(np.shape(context))

    def describe(self) -> dict[str, Any]:
        return {}


@dataclasses.dataclass(frozen=True, eq=False)
class Cost:
    """A cost model prices passes. Build one with a function such as `roofline_cost` or `profile_cost`."""

    kind: str
    label: str
    target: ModelCost
    draft: ModelCost | None
    lookup_s: float = 0.0  # A round of drafting without a model takes this long.
    lookup_level_s: float = 0.0  # Each level of such a draft adds this.
    more_drafts: tuple[ModelCost, ...] = ()  # A profile may have several networks.
    rereads_drafts: bool = False  # A draft network also reads all that the target verifies, so it never lags.
    memory: float | None = None  # Each device has this many bytes.
    device: str | None = None
    engine: str | None = None
    model: str | None = None
    error: float = 0.0  # Nine in ten measured speedups lie within a factor exp(error) of their prediction.
    time_error: float = 0.0  # This is the same for a time, whose errors do not cancel as a ratio's do.
    unmeasured: tuple[str, ...] = ()  # The errors are wider because no measurement covers these.
    # This drafter was timed on the server, so its predictions have these errors in place of the three above.
    timed: "tuple[HeadShape | Sizes, dict[str, Any]] | None" = None

    @property
    def is_bound(self) -> bool:
        return self.engine == BOUND

    @property
    def speculative_time_error(self) -> float:
        """A time with speculation is no surer than its speedup, however well plain steps were calibrated."""
        return max(self.time_error, self.error)

    def describe(self) -> dict[str, Any]:
        source = {"kind": self.kind, "label": self.label, "estimate": self.kind != "profile"}
        names = {"device": self.device, "engine": self.engine, "model": self.model, "bound": self.is_bound}
        errors = {"error": self.error, "time_error": self.time_error, "unmeasured": list(self.unmeasured)}
        return source | names | errors | self.target.describe()

    def of_drafter(self, drafting: Drafting) -> ModelCost:
        if own := self.target.for_drafter(drafting):
            return own
        for draft in self.more_drafts if drafting.model else ():
            with contextlib.suppress(InputError):
                draft.check_model(drafting.model)  # type: ignore[arg-type]
                return draft
        if self.draft is None:
            remedy = {
                "profile": "take the profile again with draft=hf and draft.name, or the head as proposer",
                "roofline": "name it with cost.draft_model",
            }
            raise InputError(f"The cost model ({self.label}) knows no draft model; {remedy[self.kind]}.")
        return self.draft


@dataclasses.dataclass(frozen=True)
class Flat(ModelCost):
    seconds: float

    def pass_s(self, rows: int, width: int, tokens: Numbers, held: Held) -> Numbers:
        return np.full(np.broadcast(tokens, held.longest).shape, self.seconds)

    def prefill_s(self, tokens: Numbers) -> Numbers:
        return np.full(np.shape(tokens), self.seconds)


def predicted_range(value: float, interval: Sequence[float] | None, error: float) -> tuple[float, float]:
    """Widens a prediction's sampling interval by the cost model's error, which is independent of it."""
    low, high = interval or (value, value)
    below, above = (math.hypot(math.log(max(end / value, 1e-9)), error) for end in (low, high))
    return value * math.exp(-below), value * math.exp(above)


def pass_widths(narrow_widths: Iterable[int], width: int) -> list[int]:
    """Lists the query lengths that a pass compiled for `width` can run at. It takes the first that fits."""
    return [*sorted(narrow for narrow in narrow_widths if 2 * narrow <= width), width]


def require_sizes(key: str, given: Any, most: int) -> list[int]:
    """Turns one size or a list of them into a rising list."""
    sizes = given if isinstance(given, list | tuple) and given else [given]
    return sorted({require_int(f"An entry of {key}", size, 1, most) for size in sizes})


def ratio_cost(c: float) -> Cost:
    """Builds Leviathan et al.'s cost model: a pass of the target takes 1, and each level of a draft `c`."""
    c = require_number("cost.c", c, 0, 1e6)
    return Cost("ratio", f"ratio c = {c:g}", Flat(1.0), Flat(c), lookup_level_s=c)
