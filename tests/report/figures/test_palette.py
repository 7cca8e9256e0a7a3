"""Looks are measured as readers see them: in CIELAB, under each colour blindness, and in grey."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.colors import to_rgb

from specbench import plot_accepted_lengths
from specbench.config import CONF_DIR
from specbench.report.figures.palette import COLOURS, USUAL_RUNGS, looks_of, numbered
from specbench.report.figures.series import MOST_SERIES
from tests.report.figures.helpers import decode, frame

# Normal vision, and the matrices of Machado, Oliveira and Fernandes (2009) for protanopia, deuteranopia and
# tritanopia. They act on linear RGB.
VISIONS = np.array(
    [
        np.eye(3),
        [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
        [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.011820, 0.042940, 0.968881]],
        [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.303900]],
    ]
)
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
APART, APART_IN_GREY = 25, 17  # in CIELAB, where about 2 can just be seen


def lab(colour):
    rgb = np.array(to_rgb(colour))
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = (VISIONS @ linear).clip(0, 1) @ TO_XYZ.T / TO_XYZ.sum(1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], axis=1)


LIGHTNESS = {colour: lab(colour)[0, 0] for colour in COLOURS}


def look_of(proposer):
    return looks_of([(proposer, False)])[0]


def distance(a, b):
    return np.linalg.norm(lab(a) - lab(b), axis=1).min()


def in_grey(a, b):
    return abs(LIGHTNESS[a.colour] - LIGHTNESS[b.colour])


def test_every_two_colours_are_apart_for_every_reader():
    assert min(distance(*pair) for pair in itertools.combinations([*COLOURS, "white"], 2)) > APART
    assert np.diff([*LIGHTNESS.values()]).min() > 8


def test_the_measure_catches_a_red_and_a_green_that_only_some_can_tell():
    assert np.linalg.norm(lab("#D62728")[0] - lab("#2CA02C")[0]) > 100
    assert distance("#D62728", "#2CA02C") < APART / 2


@settings(max_examples=200)
@given(st.data(), st.integers(2, MOST_SERIES))
def test_any_methods_differ_in_lightness_or_else_in_marker_and_hatch(data, count):
    method = st.tuples(st.sampled_from([*USUAL_RUNGS, "mine", "yours"]), st.booleans())
    looks = looks_of(data.draw(st.lists(method, min_size=count, max_size=count)))
    assert len({look.colour for look in looks}) == min(count, len(COLOURS))
    for a, b in itertools.combinations(looks, 2):
        assert in_grey(a, b) > APART_IN_GREY or (a.marker != b.marker and a.hatch != b.hatch)
        if count <= len(COLOURS):
            assert a.marker != b.marker and (in_grey(a, b) > APART_IN_GREY or a.dashes != b.dashes)


def test_a_new_method_stands_out_from_any_baseline_which_keeps_its_colour():
    for baseline in USUAL_RUNGS:
        ours, theirs = looks_of([("mine", False), (baseline, False)])
        assert in_grey(ours, theirs) > 27 and theirs.colour == look_of(baseline).colour


def test_every_preset_has_a_colour_and_the_lookups_keep_theirs_together():
    assert {path.stem for path in (CONF_DIR / "proposer").glob("*.yaml")} == {*USUAL_RUNGS}
    lookups = ["none", "blend", "prompt_lookup", "suffix", "suffix_decoding", "ngram_cache", "cascade"]
    lookups.append("llama_cache")
    looks = looks_of([(name, False) for name in lookups])
    assert [look.rung for look in looks] == [USUAL_RUNGS[name] for name in lookups]
    for a, b in itertools.pairwise(looks):
        assert not a.hatch or a.hatch != b.hatch or in_grey(a, b) > 27


@settings(max_examples=200)
@given(st.sets(st.sampled_from([*USUAL_RUNGS]), max_size=13))
def test_a_new_method_shares_its_colour_with_no_baseline_nor_a_bar_with_the_next(baselines):
    names = [*(name for name in USUAL_RUNGS if name in baselines), "mine"]
    colours = [look.colour for look in looks_of([(name, False) for name in names])]
    assert colours[-1] not in [*colours[:-1], look_of("none").colour]
    assert all(a != b for a, b in itertools.pairwise(colours))


def test_a_recorded_head_looks_like_its_kind():
    kinds = ("dspark", "dflash")
    rows = (decode(proposer="recorded", method=f"recorded {kind} + rejection", draft=kind) for kind in kinds)
    bars = [each[0] for each in plot_accepted_lengths(frame(*rows)).containers[:2]]
    assert [bar.get_facecolor()[:3] for bar in bars] == [to_rgb(look_of(kind).colour) for kind in kinds[::-1]]


def test_series_that_are_no_methods_are_apart_too():
    assert [*map(numbered, range(MOST_SERIES))] == looks_of([("mine", False)] * MOST_SERIES)


def test_bars_get_the_colours_and_hatches():
    ax = plot_accepted_lengths(frame(*(decode(proposer=name) for name in ("blend", "draft_model", "mine"))))
    bars = [each[0] for each in ax.containers[:3]]
    assert bars[0].get_facecolor()[:3] == to_rgb(look_of("blend").colour)
    assert [bool(bar.get_hatch()) for bar in bars] == [False, True, False]
