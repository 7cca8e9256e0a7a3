import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from specbench import Request
from specbench.train.answers import split, usable
from specbench.train.batches import Batches, anchors_in


def request(number, prompt, answer):
    """Its tokens say whose they are, and those of its answer are odd."""
    return Request(np.full(prompt, 2 * number + 2), number, response_ids=np.full(answer, 2 * number + 3))


@given(st.lists(st.tuples(st.integers(1, 8), st.integers(2, 8)), min_size=1, max_size=12), st.integers(1, 3))
def test_every_answer_token_but_the_first_is_a_label_once_and_no_other_token_is(sizes, shards):
    batches = Batches.of([request(number, *each) for number, each in enumerate(sizes)], 16, 2, shards)
    labels = []
    for batch in map(batches.__getitem__, range(len(batches))):
        anchors = anchors_in(batch, 16, np.random.default_rng(0))
        rows, columns = np.nonzero(np.asarray(batch.labelled(anchors, 1))[..., 0])
        labels += batch.tokens[rows, anchors[rows, columns] + 1].tolist()
        assert len(batch.tokens) % shards == 0
    assert sorted(labels) == [2 * n + 3 for n, (_, answer) in enumerate(sizes) for _ in range(answer - 1)]


def test_what_a_short_row_cuts_off_is_counted():
    kept, caveats = usable([request(0, 4, 20), request(1, 15, 5), request(2, 3, 3)], 16)
    assert [each.id for each in kept] == [0, 2]
    assert caveats == ["train.row_tokens cut 2 of the conversations, and 12 tokens of answers were lost."]


def test_no_held_out_prompt_is_trained_on():
    training, held_out = split([request(number % 20, 3, 2 + number) for number in range(60)], 0.25, seed=0)
    assert len(held_out) == 15 and not {each.id for each in training} & {each.id for each in held_out}
