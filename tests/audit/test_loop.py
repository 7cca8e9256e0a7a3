"""Each audit here has a false-alarm rate of 0.001."""

import jax.numpy as jnp
import numpy as np
import pytest

from specbench.audit.joint import Samples, joint_tests
from specbench.audit.oracle import TableOracle
from specbench.audit.reference import Reference
from specbench.audit.run import SAMPLES, run_audit, small_mock
from specbench.audit.wrong import with_fault
from specbench.decode.contracts import Proposer
from specbench.decode.draft import Draft
from specbench.errors import InputError
from specbench.proposers.draft_model import DraftModel
from specbench.proposers.none import NoDraft
from specbench.sampling.settings import Sampling
from specbench.targets.markov import markov, markov_draft
from specbench.targets.table import Table
from specbench.verifiers.block import Block
from specbench.verifiers.lenient import Lenient
from specbench.verifiers.rejection import Rejection
from specbench.verifiers.traversal import Traversal
from specbench.verifiers.typical import Typical
from tests.audit.quick import quick_audit

TARGET = small_mock()
DRAFTER = markov_draft(TARGET)
CONTROLS = Sampling(1.2, 4, 0.9, 0.2, logit_bias={1: 0.7, 3: -0.5}, allowed_token_ids=range(5))


class Parrot(Proposer):
    """Drafts the last token again, and compiles quickly."""

    def propose(self, state, context):
        return Draft.of(jnp.tile(context.tail(1), (1, context.draft_len))), state


def test_a_sampled_tree_passes_under_the_controls():
    audit = quick_audit(DraftModel(DRAFTER, [2, 2]), Traversal(), CONTROLS)
    assert audit.verdict == "lossless" and audit.loop.joint[-1].tokens == 4
    assert f"No bias found above a total variation of {audit.detectable_tv:.2g}" in str(audit)


def test_a_chain_passes_under_penalties_an_eos_and_a_context_limit():
    sampling = Sampling(
        bad_words_ids=[[1, 2]],
        repetition_penalty=1.3,
        frequency_penalty=0.4,
        presence_penalty=0.3,
        min_new_tokens=2,
    )
    target = markov(5, order=2, sharpness=1, zeros=0.2, max_context=12)
    audit = quick_audit(Parrot(), Block(), sampling, target=target, eos_ids=[0])
    assert audit.verdict == "lossless" and audit.loop.long_tokens < 6 * audit.loop.long_samples


@pytest.mark.parametrize("name", ["argmax_as_sampled", "hidden_top_k", "drops_unlikely"])
def test_faults_of_a_proposer_are_caught(name):
    audit = quick_audit(*with_fault(name, DraftModel(DRAFTER), Rejection(), Sampling()), draft_len=1)
    assert audit.breaks_claim and audit.p_value < 1e-9
    worst = min(audit.loop.joint, key=lambda test: test.p_value).too_frequent[0]
    assert worst.observed > worst.expected and str(worst) in str(audit)


def with_an_unshaped_bonus_token(probs, **options):
    method = with_fault("unshaped_extra", Parrot(), Rejection(), Sampling(0.5, allowed_token_ids=[0, 1]))
    return quick_audit(*method, target=Table.from_probs(probs), **options)


def test_a_bonus_token_without_the_controls_is_caught_past_the_fourth_token():
    audit = with_an_unshaped_bonus_token([0.7, 0.3, 0], samples=100_000)
    assert audit.breaks_claim and "At output token 5, the least likely tokens" in str(audit)
    assert not any(test.too_frequent for test in audit.loop.joint)


def test_an_impossible_sequence_fails_at_once():
    audit = with_an_unshaped_bonus_token([0.6, 0.2, 0.2])
    assert (audit.verdict, audit.p_value, audit.loop.samples) == ("biased", 0, 0)
    assert all(excess.tokens[-1] == 2 for excess in audit.loop.impossible) and "impossible" in str(audit)


def test_a_bias_of_one_percent_is_caught_and_a_lossy_claim_is_not_broken():
    target = Table.from_probs([0.5, 0.5])
    # The draft is accepted with probability 0.51.
    audit = quick_audit(Parrot(), Lenient(0.5 / 0.51), target=target, samples=100_000)
    assert audit.verdict == "biased" and not audit.breaks_claim
    assert quick_audit(Parrot(), Lenient(1), target=target, samples=100_000).verdict == "lossless"


def test_no_draft_or_no_rejection_is_inconclusive():
    assert quick_audit(NoDraft(), samples=1000).verdict == "inconclusive"
    audit = quick_audit(Parrot(), Lenient(), target=Table.from_probs([1.0, 0.0]), samples=1000)
    assert audit.verdict == "inconclusive" and audit.loop.rounds.rejecting == 0


def test_a_lossy_rule_is_lossless_when_greedy():
    audit = run_audit(markov(6, seed=1), Parrot(), Typical(), Sampling(0, logit_bias={2: 3}))
    assert audit.verdict == "lossless" and audit.exact_tv < 1e-12 and audit.lossy
    assert "argmax" in str(audit) and "these settings only" in str(audit)


def test_coupled_sampling_passes_with_top_p_and_min_p_exactly_on_a_boundary():
    target = Table.from_probs([[0.5, 0.3, 0.2], [0.25, 0.25, 0.5], [0.6, 0.15, 0.25]])
    audit = quick_audit(Parrot(), sampling=Sampling(top_p=0.8, min_p=0.5, coupled=True), target=target)
    assert audit.verdict == "lossless"


@pytest.mark.slow
def test_a_large_vocabulary_says_how_little_it_resolves():
    audit = quick_audit(Parrot(), target=markov(200, sharpness=1), samples=5000)
    assert audit.detectable_tv > 0.5 and audit.verdict == "inconclusive"
    audit = quick_audit(Parrot(), target=markov(200, sharpness=1), samples=50_000)
    assert (audit.verdict, audit.joint_tokens) == ("lossless", 1) and "in the first token," in str(audit)


@pytest.mark.parametrize(("total_variation", "caught"), [(0, False), (0.01, True)])
def test_the_default_sample_detects_the_worst_spread_of_one_percent(total_variation, caught):
    mock = TableOracle(TARGET, Reference(Sampling(), 1.0), Sampling().bind(6))
    texts, rng = np.indices((3, 6, 6, 6, 6)).reshape(5, -1).T, np.random.default_rng(0)
    wanted = np.exp(mock.table.astype(float))[texts[:, :-1], texts[:, 1:]].prod(1)
    biased = wanted * (1 + 2 * total_variation * rng.choice([-1, 1], len(wanted)))
    drawn = np.repeat(texts, rng.multinomial(SAMPLES, biased / biased.sum()), axis=0)
    responses = np.pad(drawn[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
    test = joint_tests(mock, Samples(np.arange(3)[:, None], drawn[:, 0], responses), 0.001)[-1]
    assert bool(test.too_frequent) == caught and test.detectable_tv + test.pooled_mass < 0.01


def test_an_excess_within_chance_is_no_example_of_a_bias():
    even = Table.from_probs([0.25] * 4)
    mock = TableOracle(even, Reference(Sampling(), 1.0), Sampling().bind(4))
    drawn = np.repeat(np.arange(4), [3000, 2510, 2490, 2000])
    responses = np.stack([drawn, np.full_like(drawn, -1)], axis=1)
    (test,) = joint_tests(mock, Samples(np.zeros((1, 1), int), np.zeros_like(drawn), responses), 0.001)
    assert [each.tokens for each in test.too_frequent] == [[0]]


@pytest.mark.parametrize(
    "options", [{"samples": 10}, {"false_alarm": 0}, {"logit_tolerance": -1}, {"exact": 1}]
)
def test_bad_settings_are_refused_by_key(options):
    with pytest.raises(InputError, match=f"audit.{next(iter(options))}"):
        run_audit(**options)
