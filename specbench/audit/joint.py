"""Pearson's chi-square test holds the first few tokens to the target's joint distribution."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

from specbench.audit.evidence import FAMILIES, MOST_EXAMPLES, POWER, Excess
from specbench.audit.oracle import Oracle
from specbench.audit.reference import Texts
from specbench.decode.history import NO_TOKEN

LEAST_EXPECTED = 10  # a cell that expects fewer samples is pooled
LEAST_SURPRISE = 2  # an excess of fewer standard deviations is no example of a bias
_MOST_ENTRIES = 2**23
MOST_KEPT = 64  # cells whose counts are kept for the figure


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    prompts: Texts
    prompt: Int[np.ndarray, " samples"]  # which one each sample answers, drawn uniformly
    # Padded on the right with -1. The last column lies past the limit, and should hold nothing.
    responses: Int[np.ndarray, "samples slots"]

    @property
    def length(self) -> int:
        return self.responses.shape[1] - 1

    def prompt_ids(self, index: int) -> list[int]:
        return [token for token in self.prompts[index].tolist() if token != NO_TOKEN]


@dataclasses.dataclass(frozen=True)
class JointTest:
    tokens: int
    cells: int
    p_value: float  # uncorrected
    # A total variation this large, over the cells, is detected however it is spread.
    detectable_tv: float
    pooled_mass: float  # of the rare sequences, which are tested in groups only
    too_frequent: list[Excess]
    # The counts of cells spread evenly from the rarest to the likeliest, chosen without regard to the sample.
    expected: list[float]
    observed: list[int]

    @property
    def unseen_tv(self) -> float:
        return min(1.0, self.detectable_tv + self.pooled_mass)


@dataclasses.dataclass(frozen=True)
class _Cells:
    """Holds prefixes of the output, with how often each should and did occur."""

    prompt: Int[np.ndarray, " cells"]
    tokens: Texts
    expected: Float[np.ndarray, " cells"]
    observed: Int[np.ndarray, " cells"]


def joint_tests(oracle: Oracle, samples: Samples, false_alarm: float) -> list[JointTest]:
    """Tests each length of prefix. Short prefixes have few cells, and so reveal smaller biases."""
    level = false_alarm / (FAMILIES * samples.length)
    return [_test(samples, *cells, level, oracle.allowance) for cells in _partitions(oracle, samples)]


def _partitions(oracle: Oracle, samples: Samples) -> Iterator[tuple[_Cells, list[_Cells]]]:
    """Splits the common prefixes by their next token. The cells depend on the target alone, not on the data.

    A prefix's rare continuations form one cell, which is not split again. So do all of them, where
    rounding could decide what a truncation keeps.
    """
    total, prompts, options = len(samples.prompt), len(samples.prompts), oracle.vocab_size + 1
    least = max(LEAST_EXPECTED, total * options / _MOST_ENTRIES)
    counts = np.bincount(samples.prompt, minlength=prompts)
    no_tokens = np.zeros((prompts, 0), int)
    common = _Cells(np.arange(prompts), no_tokens, np.full(prompts, total / prompts), counts)
    members, cell, rare = np.arange(total), samples.prompt, list[_Cells]()
    for place in range(samples.length):
        # Column 0 is the end of the text, which follows an EOS for certain.
        ended = np.isin(common.tokens, oracle.reference.eos_ids).any(1, keepdims=True)
        scores = oracle.scores(np.hstack([samples.prompts[common.prompt], common.tokens]), place)
        sure, maybe = oracle.kept(scores)
        probs = oracle.reference.probs(scores, maybe)
        expected = common.expected[:, None] * np.hstack([ended, probs * ~ended])
        child = cell * options + samples.responses[members, place] - NO_TOKEN
        observed = np.bincount(child, minlength=expected.size).reshape(expected.shape)
        thick = (expected >= least) & (ended | (sure == maybe).all(1, keepdims=True))
        thin = (cells.sum(1, where=~thick) for cells in (expected, observed))
        rare = [*rare, _Cells(common.prompt, common.tokens, *thin)]
        parent, option = np.nonzero(thick)
        tokens = np.column_stack([common.tokens[parent], option + NO_TOKEN])
        common = _Cells(common.prompt[parent], tokens, expected[thick], observed[thick])
        stays = thick.ravel()[child]
        members, cell = members[stays], (thick.cumsum() - 1)[child[stays]]
        yield common, rare


def _test(samples: Samples, common: _Cells, rare: list[_Cells], level: float, allowance: float) -> JointTest:
    total = len(samples.prompt)
    expected = np.concatenate([cells.expected for cells in (common, *rare)])
    observed = np.concatenate([cells.observed for cells in (common, *rare)])
    # The thin cells become one, which takes in the smallest other cell if it is still thin.
    thin = expected < LEAST_EXPECTED
    if expected[thin].sum() < LEAST_EXPECTED:
        thin[np.where(thin, np.inf, expected).argmin()] = True
    expected, observed = (np.append(counts[~thin], counts[thin].sum()) for counts in (expected, observed))
    p_value, detectable = 1.0, 1.0
    if (cells := len(expected)) > 1:
        # A chi-square law scaled to the statistic's exact variance, which small cells raise.
        variance = 2 * (cells - 1) + np.sum(1 / expected) - (cells**2 + 2 * cells - 2) / total
        rounding = total * common.tokens.shape[1] * allowance**2  # what it may add to the statistic
        scale = max(1.0, (variance + 4 * rounding) / (2 * (cells - 1 + rounding)))
        freedom = (cells - 1 + rounding) / scale
        p_value = special.chdtrc(freedom, np.sum((observed - expected) ** 2 / expected) / scale)
        critical = special.chdtri(freedom, level)
        shift = optimize.brentq(
            lambda x: special.chndtr(critical, (cells - 1) / scale, x) - (1 - POWER), 0, 2 * critical + 99
        )
        # By Cauchy-Schwarz, a total variation t shifts the statistic by at least 4 t^2 a sample.
        detectable = min(1.0, (np.sqrt(scale * shift) + np.sqrt(rounding)) / np.sqrt(4 * total))
    kept = np.argsort(expected, kind="stable")[np.linspace(0, cells - 1, min(cells, MOST_KEPT), dtype=int)]
    return JointTest(
        tokens=common.tokens.shape[1],
        cells=cells,
        p_value=float(p_value),
        detectable_tv=float(detectable),
        pooled_mass=float(sum(cells.expected.sum() for cells in rare) / total),
        too_frequent=_too_frequent(samples, common, rare) if p_value < level else [],
        expected=expected[kept].tolist(),
        observed=observed[kept].tolist(),
    )


def _too_frequent(samples: Samples, common: _Cells, rare: list[_Cells]) -> list[Excess]:
    per_prompt, found = len(samples.prompt) / len(samples.prompts), []
    for cells in (common, *rare):
        surprise = (cells.observed - cells.expected) / np.sqrt(cells.expected.clip(LEAST_EXPECTED))
        for index in np.argsort(-surprise)[:MOST_EXAMPLES]:
            excess = Excess(
                tokens=[token for token in cells.tokens[index].tolist() if token != NO_TOKEN],
                observed=float(cells.observed[index] / per_prompt),
                expected=float(cells.expected[index] / per_prompt),
                prompt=samples.prompt_ids(cells.prompt[index]),
                rare_next=cells is not common,
            )
            found.append((surprise[index], excess))
    found.sort(key=lambda entry: -entry[0])
    return [excess for surprise, excess in found[:MOST_EXAMPLES] if surprise > LEAST_SURPRISE]
