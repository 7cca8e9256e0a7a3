"""A method's colour and marker, which follow from its names alone."""

import collections
import dataclasses
import zlib
from collections.abc import Iterable
from typing import Any

PROPOSERS = (
    "blend",
    "prompt_lookup",
    "suffix",
    "ngram_cache",
    "draft_model",
    "llama_cache",
    "cascade",
    "recycling",
    "none",
)
VERIFIERS = ("rejection", "block", "match", "traversal", "lenient", "typical", "top_k")
# Paul Tol's "muted" scheme, which is safe for the colour-blind. Other methods take from his "vibrant" one.
COLOURS = ("#332288", "#CC6677", "#44AA99", "#DDCC77", "#882255", "#88CCEE", "#117733", "#AA4499", "#999933")
OTHER_COLOURS = ("#EE7733", "#0077BB", "#CC3311", "#EE3377", "#000000")
GREY = "#999999"
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">")
_DASHES = ("-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (2, 1)), (0, (8, 2)))
_TINTS = (0.0, 0.4, -0.45, 0.62)  # towards white, or below 0 towards black


@dataclasses.dataclass(frozen=True)
class Look:
    colour: str
    marker: str
    dashes: Any = "-"
    lossy: bool = False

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
    def bar(self) -> dict[str, Any]:
        """Arguments for `bar`. A lossy rule's bars are hatched."""
        hatch = "/////" if self.lossy else None
        return {"color": self.colour, "edgecolor": "white", "linewidth": 0.3, "hatch": hatch}


def look_of(proposer: str, verifier: str = "rejection", lossy: bool = False) -> Look:
    if proposer in PROPOSERS and verifier in VERIFIERS:
        # Two Latin squares: either name changes both colour and marker, and no two methods share both.
        row, column = PROPOSERS.index(proposer), VERIFIERS.index(verifier)
        colour, marker = COLOURS[(row + column) % len(COLOURS)], MARKERS[(row + 2 * column) % len(MARKERS)]
        return Look(GREY if proposer == "none" else colour, marker, lossy=lossy)
    number = zlib.crc32(f"{proposer} + {verifier}".encode(errors="replace"))  # `hash` differs by process
    marker_index, colour_index = divmod(number, len(OTHER_COLOURS))
    return Look(OTHER_COLOURS[colour_index], MARKERS[marker_index % len(MARKERS)], lossy=lossy)


def told_apart(looks: Iterable[Look]) -> list[Look]:
    """Later series of a colour, such as one method under other settings, get its shades and other dashes."""
    seen: collections.Counter[str] = collections.Counter()
    result = []
    for look in looks:
        turn = seen[look.colour]
        seen[look.colour] += 1
        colour = _tinted(look.colour, _TINTS[turn % len(_TINTS)])
        result.append(dataclasses.replace(look, colour=colour, dashes=_DASHES[turn % len(_DASHES)]))
    return result


def _tinted(colour: str, tint: float) -> str:
    end = 255 if tint > 0 else 0
    return "#" + "".join(
        f"{round(part + abs(tint) * (end - part)):02X}" for part in bytes.fromhex(colour[1:])
    )
