"""An invalid draft or law is refused with its request, round, node, value and rule."""

import dataclasses
import inspect

import jax.numpy as jnp
import numpy as np
import pytest

from specbench import Draft, InputError, Law, Proposer, Request, Trace, Verifier, run_audit, run_decode
from specbench.assembly import assemble
from specbench.audit.exact import CHAINS, built_in_pairs, exact_test
from specbench.decode.faults import Rule
from specbench.proposers.cascade import Cascade
from specbench.proposers.length import HeuristicLength
from specbench.proposers.prompt_lookup import PromptLookup
from specbench.simulate.forcing import force
from specbench.targets.table import Table
from tests.mocks import always, cycle

NAN = float("nan")
# Each round writes one token, so only the long request has a text of 7, in its third round.
REQUESTS = [Request([0], "short"), Request([2, 0, 1, 2, 0], "long")]
VALID = {
    "tokens": [0, 1, 2],
    "parents": [0, 1, 0],
    "count": 2,
    "probs": np.eye(3).tolist(),
    "stop": [1.0, 0.0, 0.0, 0.0],
    "extra": [1.0, 0.0, 0.0],
}


class Spoiler(Proposer):
    """Gives each field's second value when the text has 7 tokens. One program serves all cases."""

    fields: dict

    def propose(self, state, context):
        spoiled = (context.history.length == 7).astype(int)
        own = {name: values[spoiled] for name, values in self.fields.items()}
        draft = Draft.of(own["tokens"], own["count"], parents=own["parents"], probs=own["probs"])
        return draft.replace(source=draft.source + spoiled[:, None]), state


class SpoiledLaw(Verifier):
    lossless, handles_trees = False, True
    fields: dict

    def law(self, draft, target_probs):
        spoiled = draft.source[0]
        return Law(self.fields["stop"][spoiled], jnp.tile(self.fields["extra"][spoiled], (4, 1)))


def decode_with(**changes):
    fields = {name: jnp.array([value, changes.get(name, value)]) for name, value in VALID.items()}
    options = {"draft_len": 3, "max_new_tokens": 4, "batch_size": 2}
    return run_decode(cycle(3), REQUESTS, Spoiler(fields), SpoiledLaw(fields), **options)


def row(probs):
    return [[1.0, 0, 0], probs, [0, 0, 1.0]]


CASES = [
    (Rule.TOKEN, {"tokens": [0, -1, 0]}, "token -1 at node 2, in `tokens[1]`. `History.read` and `tail` pad"),
    (Rule.TOKEN, {"tokens": [2**31 - 1, 3, 0]}, "token 2147483647 at node 1, in `tokens[0]`. A token must"),
    (Rule.TOKEN, {"tokens": [0, 3, 0], "stop": [NAN] * 4}, "token 3 at node 2, in `tokens[1]`. A token must"),
    (Rule.PARENT, {"parents": [0, 2, 0]}, "gave node 2 the parent 2, in `parents[1]`"),
    (Rule.PARENT, {"parents": [-1, 0, 0]}, "gave node 1 the parent -1, in `parents[0]`"),
    (Rule.PROBS_SUM, {"probs": row([0.5, 0.25, 0])}, "node 2 a row `probs[1]` that sums to 0.75."),
    (Rule.PROBS_SUM, {"probs": row([1, NAN, 0])}, "node 2 a row `probs[1]` that sums to nan."),
    (Rule.PROBS_SIGN, {"probs": row([1.5, -0.5, 0])}, "node 2 a row `probs[1]` that holds -0.5."),
    (Rule.STOP_SIGN, {"stop": [1.25, 0, -0.25, 0]}, "spoiled_law gave node 2 a `stop` of -0.25. It must"),
    (Rule.STOP_SIGN, {"stop": [1, NAN, 0, 0]}, "node 1 a `stop` of nan."),
    (Rule.STOP_ON_PADDING, {"stop": [0.5, 0, 0, 0.5]}, "node 3 a `stop` of 0.5, but that node is padding"),
    (Rule.STOP_SUM, {"stop": [0.5, 0, 0, 0]}, "a `stop` that sums to 0.5 "),
    (
        Rule.EXTRA_SUM,
        {"stop": [0, 1.0, 0, 0], "extra": [1.0, 1, 0]},
        "node 1 a row of `extra` that sums to 2.",
    ),
    (Rule.EXTRA_SIGN, {"extra": [2.0, -1, 0]}, "node 0 a row of `extra` that holds -1."),
]


@pytest.mark.parametrize(("rule", "changes", "said"), CASES)
def test_a_decode_names_the_request_the_round_the_node_the_value_and_the_rule(rule, changes, said):
    with pytest.raises(InputError) as caught:
        decode_with(**changes)
    message = str(caught.value)
    assert message.startswith("While decoding request long, in round 3, ") and said in message
    assert ("History.read" in message) == (changes.get("tokens") == [0, -1, 0])


def test_every_rule_of_a_draft_or_law_has_a_case():
    assert set(Rule) - {case[0] for case in CASES} == {Rule.LOGITS, Rule.NO_TOKEN_LEFT}


def test_padding_may_hold_anything():
    run = decode_with(tokens=[0, 1, -1], parents=[0, 1, 9], probs=[[1.0, 0, 0], [0, 1.0, 0], [NAN] * 3])
    assert run.summary["tokens"] == 8


@pytest.mark.parametrize(
    ("propose", "said"),
    [
        (lambda draft, state: draft, r"must return \(Draft, state\)"),
        (
            lambda draft, state: (draft, draft.count),
            r"`state` .* from nothing to the shape \(1,\)\. .*`init`",
        ),
        (
            lambda draft, state: (Draft.of(draft.tokens, parents=[-1]).prune(draft.real), state),
            "gave node 1 the parent -1",
        ),
    ],
    ids=["no state", "no init", "pruned"],
)
def test_a_first_attempts_slips_are_named(propose, said):
    class Slips(Proposer):
        def propose(self, state, context):
            return propose(Draft.of(context.tail(1)), state)

    with pytest.raises(InputError, match=said):
        run_decode(cycle(3), [[0]], Slips(), max_new_tokens=2)


@pytest.mark.parametrize(
    "wrap",
    [HeuristicLength, lambda part: Cascade(part, PromptLookup()), lambda part: Cascade(PromptLookup(), part)],
    ids=["length", "first", "second"],
)
def test_a_part_that_forgets_its_state_is_named(wrap):
    class Forgets(Proposer):
        def propose(self, state, context):
            return Draft.of(context.tail(1))

    with pytest.raises(InputError, match=r"Proposer forgets must return \(Draft, state\)"):
        run_decode(cycle(3), [[0]], wrap(Forgets()), max_new_tokens=2)


@pytest.mark.parametrize(("name", "shape"), [("parents", (3,)), ("count", (2, 1)), ("confidence", (2,))])
def test_a_draft_names_the_argument_whose_shape_is_wrong(name, shape):
    as_users_call_it = inspect.unwrap(Draft.of)  # Only tests check the annotations.
    with pytest.raises(InputError, match=rf"`{name}` of shape \({shape[0]},.*make it \(2,"):
        as_users_call_it(jnp.zeros((2, 4), int), **{name: jnp.zeros(shape, int)})


class ReadsPastTheEnd(Proposer):
    """Its second branch copies from the last token on, once the answer has two tokens."""

    def propose(self, state, context):
        text = context.history
        second = text.read(jnp.where(text.length - text.prompt_length < 2, 0, text.length - 1), 2)
        return Draft.of(jnp.hstack([text.tail(2), second]), parents=[0, 1, 0, 3]), state


PADDING = r"proposer reads_past_the_end drafted the token -1 at node 4, .*`History.read`"
RECORDED = [Request(np.int32([1, 2]), "talk", response_ids=np.int32([3, 4, 5, 6]))]


@pytest.mark.slow
def test_an_audit_names_its_prompt():
    with pytest.raises(InputError, match=r"the audit's prompt \[[\d, ]+\], in round [23], " + PADDING):
        run_audit(proposer=ReadsPastTheEnd(), samples=1000, exact=False)


def test_a_replay_and_teacher_forcing_name_the_request():
    with pytest.raises(InputError, match="decoding request talk, in round 3, " + PADDING):
        run_decode(Trace.of(RECORDED), RECORDED, ReadsPastTheEnd())
    method, setup = assemble(Trace.of(RECORDED), ReadsPastTheEnd())
    with pytest.raises(InputError, match="reading request talk, in round 3, " + PADDING):
        list(force(method, setup, None, RECORDED))


def test_teacher_forcing_names_the_round_whose_logits_hold_nan():
    method, setup = assemble(Table(jnp.zeros((7, 7)).at[4].set(NAN)), always(1))
    with pytest.raises(InputError, match="request talk, in round 3, the target's logits hold NaN"):
        list(force(method, setup, None, RECORDED))


def test_the_exact_test_spells_out_the_call_that_failed():
    class StopsAtTheEnd(Verifier):
        def law(self, draft, target_probs):
            return Law(jnp.zeros(draft.width + 1).at[-1].set(1), target_probs)

    short = dataclasses.replace(CHAINS[0], picks="s", width=2)
    call = r"On Draft.of\(\[0, 0\], count=1, probs=\[\[0.*\) with target_probs=\[\[0.*\]\], "
    with pytest.raises(InputError, match=call + "verifier stops_at_the_end gave node 2 a `stop` of 1, but"):
        exact_test(StopsAtTheEnd(), [(built_in_pairs(False)[0], short)])
