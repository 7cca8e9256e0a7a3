import heapq

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specbench.decode.contracts import Setup
from specbench.errors import InputError
from specbench.ngram.cache import NgramCache
from specbench.ngram.journal import LONGEST_MATCH
from specbench.proposers.blend import Blend
from specbench.proposers.blend_evidence import LANES, PATTERN
from specbench.proposers.blend_weights import estimate
from tests.ngram import reference
from tests.ngram.test_cache import cache_of
from tests.proposers.catalog import first_draft, history_of, real_tokens
from tests.proposers.test_copying import copy_rule
from tests.proposers.test_counting import read_pairs, replay
from tests.traces import PAIRS, rounds_by_rule

ALONE = {"use_responses": False, "use_recycled": False}
TEXTS = reference.skewed_texts(0, 12, 400, 30)


def noise(seed, length):
    return np.random.default_rng(seed).integers(0, 5000, length).tolist()


def forked(shared):
    """Six passages with one middle. Only the opening before those `shared` tokens tells how each goes on."""
    return [noise(seed, 30) + noise(99, shared) + noise(seed + 50, 64) for seed in range(6)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tree", "draft_len", "floor"), [(True, 16, 2.15), (False, 10, 1.84), (True, 32, 2.3)]
)
def test_it_reaches_its_floors_on_the_vicuna_trace(optimized, data_file, tree, draft_len, floor):
    pairs = read_pairs(data_file("vicuna-7b-mt-bench.jsonl"))
    assert replay(Blend(tree=tree), pairs, draft_len=draft_len).summary["tokens_per_round"] >= floor


def test_it_takes_fewer_rounds_than_prompt_lookup_on_a_generated_trace():
    lookup = rounds_by_rule(lambda text: copy_rule(text, [], 16, 1, 3, False), PAIRS[:40])
    assert replay(Blend(), PAIRS[:40], draft_len=16).summary["rounds"] < sum(lookup)


def test_the_draft_is_the_best_first_search_of_its_estimates():
    blend, width, least = Blend(**ALONE), 12, 0.02
    draft = first_draft(blend.replace(min_probability=least), TEXTS, width)
    history = history_of(TEXTS, 420)
    tails = history.tail(LONGEST_MATCH)

    @jax.jit
    def look(row, path, depth):
        root, evidence, child = blend.sources_at(
            None, jax.tree.map(lambda leaf: leaf[row], history), tails[row], 0, width
        )
        found = evidence(jax.lax.fori_loop(0, depth, lambda place, node: child(node, path[place]), root))
        return estimate(blend.weights, found), found.echoes

    for row, text in enumerate(TEXTS):
        frontier, path, reach, chosen = [], [], 1.0, []
        while len(chosen) < width:
            (tokens, probs), echoes = jax.device_get(
                look(row, np.resize(np.int32([*path, 0]), width), len(path))
            )
            assert probs.sum() < 1
            assert len(set(tokens[probs > 0])) == (probs > 0).sum()
            check_echoes(echoes, text, path)
            for place in np.flatnonzero(probs):
                entry = (-reach * probs[place], len(chosen), place, [*path, tokens[place]], probs[place])
                heapq.heappush(frontier, entry)
            negated, parent, _, path, confidence = heapq.heappop(frontier)
            if (reach := -negated) < least:
                break
            chosen.append((path[-1], parent, confidence))
        drafted = np.stack([draft.tokens[row], draft.parents[row], draft.confidence[row]], 1)[
            : draft.count[row]
        ]
        np.testing.assert_allclose(drafted, np.reshape(chosen, (-1, 3)), rtol=1e-4)


def check_echoes(echoes, text, path):
    tail = (text + path)[::-1][:PATTERN]

    def agreement(place):
        return [
            back < min(place, len(tail)) and text[place - 1 - back] == tail[back] for back in range(PATTERN)
        ]

    best = [
        max(range(lane, len(text), LANES), key=lambda p: (agreement(p), p), default=None)
        for lane in range(LANES)
    ]
    assert echoes.tokens.tolist() == [-1 if place is None else text[place] for place in best]


@pytest.mark.parametrize("tree", [False, True])
def test_long_repeats_in_the_request_are_followed_to_the_full_length(tree):
    passage, period = noise(0, 100), [5, 6, 7]
    cases = [(passage + noise(1, 5000) + passage[:30], passage[30:62]), (period * 9, (period * 11)[:32])]
    for shared in (4, 20, 50):
        passages = forked(shared)
        text = [token for one in [passages[0], *passages[1:2] * 20, *passages[2:]] for token in one]
        cases.append((text + passages[0][:-64], passages[0][-64:-32]))
    draft = first_draft(Blend(tree, **ALONE), [text for text, _ in cases], 32, 5000)
    for row, (_, wanted) in enumerate(cases):
        assert real_tokens(draft)[row] == wanted
        assert draft.parents[row].tolist() == list(range(32))


@pytest.mark.slow
def test_long_repeats_of_saved_responses_are_followed_to_the_full_length(tmp_path):
    passages, blend = forked(30), Blend(memory=tmp_path / "memory", memory_capacity=2**15)
    responses = [passages[0], *passages[1:2] * 30, *passages[2:]]
    replay(blend, [([1], response) for response in responses], draft_len=32).save_memory()
    assert set(NgramCache.load(tmp_path / "memory").items()) == reference.as_items(reference.count(responses))
    again = replay(
        blend, [(passages[0][:60], passages[0][60:]), ([1], noise(7, 123))], draft_len=32, leaks="allow"
    )
    assert again.steps["accepted"][:2].tolist() == [32, 31]


def test_a_corpus_and_a_provisional_prefix_are_read(tmp_path):
    cache_of([*range(50)]).save(tmp_path / "corpus")
    blend = Blend(False, corpus=tmp_path / "corpus", **ALONE)
    draft = first_draft(blend, [[90, 91], [60, 61, 62, 63, 64, 65, 66, 60]], 3, prefix=[[10, 11], [61, 62]])
    assert real_tokens(draft) == [[12, 13, 14], [63, 64, 65]]


def bands_of_confidence(pairs, every=5):
    """For low, middling and high estimates of the next token: how often it was right, and their mean."""
    cuts = [
        (prompt + response, len(prompt) + cut)
        for prompt, response in pairs
        for cut in range(0, len(response), every)
    ]
    draft = first_draft(Blend(False, **ALONE), [text[:cut] for text, cut in cuts], 1, 32000)
    right, confidence = draft.tokens[:, 0] == [text[cut] for text, cut in cuts], draft.confidence[:, 0]
    for low, high in ((0, 0.2), (0.2, 0.7), (0.7, 1)):
        within = (low <= confidence) & (confidence < high)
        assert within.sum() > 200
        yield right[within].mean(), confidence[within].mean()


@pytest.mark.slow
def test_the_estimates_are_calibrated_on_the_vicuna_trace(optimized, data_file):
    for right, confidence in bands_of_confidence(read_pairs(data_file("vicuna-7b-mt-bench.jsonl"))[2::4]):
        assert abs(right - confidence) < 0.08


def test_a_higher_estimate_is_right_more_often_on_a_generated_trace():
    """The weights were fitted to English, so only their order carries over."""
    low, middle, high = (right for right, _ in bands_of_confidence(PAIRS, every=1))
    assert low < middle < high


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(InputError, match="no source"):
        Blend(use_request=False, use_responses=False).prepare(Setup(1, 0, 4, 8, has_logits=False))
    with pytest.raises(InputError, match="min_probability"):
        Blend(min_probability=jnp.nan)
    with pytest.raises(InputError, match="use_responses"):
        Blend(memory="file", use_responses=False)
