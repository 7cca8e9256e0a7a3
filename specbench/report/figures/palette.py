"""Gives the series of a figure looks that stay apart, also for colour-blind readers and in grey."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

Option = TypeVar("Option")
# A ladder from dark to light, in equal steps of lightness. Its hues were searched for the largest least
# distance under normal vision, protanopia, deuteranopia and tritanopia.
COLOURS = ("#052855", "#7D0A2D", "#6E5000", "#555FCD", "#828282", "#00AAD2", "#FF9B7D", "#E1D250")
NAVY, WINE, BROWN, INDIGO, GREY, CYAN, SALMON, YELLOW = range(len(COLOURS))
# In the order of a legend. Methods that are often compared lie far apart on the ladder.
USUAL_RUNGS = {
    **{"none": GREY, "blend": NAVY, "prompt_lookup": SALMON},
    **{f"prompt_lookup_{engine}": SALMON for engine in ("transformers", "vllm", "vllm_0_35")},
    **{"suffix": INDIGO, "suffix_decoding": CYAN, "ngram_cache": WINE, "cascade": YELLOW},
    **{"llama_cache": BROWN, "recycling": BROWN, "draft_model": WINE, "eagle3": CYAN, "dflash": BROWN},
    **{"dflash2": SALMON, "dspark": YELLOW, "mtp": INDIGO, "gemma4_assistant": WINE, "recorded": CYAN},
}
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">")
_DASHES = ("-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (2, 1)), (0, (8, 2)))
_HATCHES = (None, "////", "....", "\\\\\\\\", "xxxx", "ooo", "-----", "++++", "||||", "**")
_BY_APPEAL = (WINE, SALMON, INDIGO, CYAN, NAVY, BROWN, YELLOW, GREY)
_FAR = 3  # rungs; a colour gains nothing from lying farther from the others


@dataclasses.dataclass(frozen=True)
class Look:
    rung: int
    marker: str
    dashes: Any
    hatch: str | None
    lossy: bool

    @property
    def colour(self) -> str:
        return COLOURS[self.rung]

    @property
    def line(self) -> dict[str, Any]:
        """Arguments for `plot`. A lossy rule's markers are hollow."""
        return {
            "color": self.colour,
            "linestyle": self.dashes,
            "linewidth": 1.1,
            "marker": self.marker,
            "markersize": 3.8,
            "markerfacecolor": "white" if self.lossy else self.colour,
            "markeredgewidth": 0.8,
        }

    @property
    def dots(self) -> dict[str, Any]:
        return self.line | {"linestyle": "none"}

    @property
    def bar(self) -> dict[str, Any]:
        """Arguments for `bar`. A lossy rule's bars are hollow. A hatch is drawn in the edge's colour."""
        hatch = {"hatch": self.hatch, "hatch_linewidth": 0.5}  # thinner than an error bar
        if self.lossy:
            return {"color": "white", "edgecolor": self.colour, "linewidth": 0.8} | hatch
        return {"color": self.colour, "edgecolor": "white", "linewidth": 0.3} | hatch


def looks_of(methods: Sequence[tuple[str | None, bool]]) -> list[Look]:
    """Gives a look for each proposer and lossiness, of a figure's series.

    Neighbours on the ladder are too alike in grey, so they differ in marker, dashes and hatch too.
    """
    looks: list[Look] = []
    for rung, (_, lossy) in zip(_rungs([proposer for proposer, _ in methods]), methods, strict=True):
        alike = [look for look in looks if abs(look.rung - rung) <= 1]
        markers = _rarest((*MARKERS[rung:], *MARKERS[:rung]), [look.marker for look in alike])
        marker = _rarest(markers, [look.marker for look in looks])[0]
        dashes = _rarest(_DASHES, [look.dashes for look in alike])[0]
        # Hollow bars have no lightness to tell them apart.
        rivals = [look.hatch for look in looks if look.lossy and lossy]
        hatches = _rarest(_rarest(_HATCHES[lossy:], [look.hatch for look in alike]), rivals)
        # A hatch's white lines hide a step of lightness.
        hatch = _rarest(hatches, [look.hatch for look in looks if look.hatch and abs(look.rung - rung) == 2])[
            0
        ]
        looks.append(Look(rung, marker, dashes, hatch, lossy))
    return looks


def numbered(number: int) -> Look:
    """Gives the look of a series that is no method."""
    return looks_of([(None, False)] * (number + 1))[number]


def _rungs(proposers: Sequence[str | None]) -> list[int]:
    """A built-in proposer has its usual colour if that is free. Any other gets the one that stands out.

    A user's own method is the figure's subject, so a colour is kept for it, and is the last to be shared.
    """
    own = [place for place, proposer in enumerate(proposers) if proposer not in USUAL_RUNGS]
    rungs: dict[int, int] = {}
    for place, proposer in enumerate(proposers):
        usual, free = USUAL_RUNGS.get(proposer or "", -1), {*range(len(COLOURS))} - {GREY, *rungs.values()}
        if (usual in free and len(free) > len(own)) or (usual == GREY and GREY not in rungs.values()):
            rungs[place] = usual

    def merit(place: int, rung: int) -> tuple[int, ...]:
        def clearance(places: Iterable[int]) -> int:
            return min([_FAR, *(abs(rung - rungs[other]) for other in places if other in rungs)])

        beside = clearance([place - 1, place + 1])
        return beside > 0, clearance(own) > 0, rung != GREY, clearance(rungs), beside

    for place in (*own, *range(len(proposers))):
        if place not in rungs:
            rungs[place] = max(_rarest(_BY_APPEAL, [*rungs.values()]), key=functools.partial(merit, place))
    return [rungs[place] for place in range(len(proposers))]


def _rarest(options: Sequence[Option], used: Sequence[Option]) -> list[Option]:
    fewest = min(map(used.count, options))
    return [option for option in options if used.count(option) == fewest]
