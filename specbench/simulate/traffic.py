"""Serves a run's rounds as traffic, and predicts the latency at each load, with speculation and without."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from specbench.cost.round import FREE_LOOKUPS
from specbench.cost.source import Cost, predicted_range
from specbench.decode import caveats
from specbench.decode.intervals import ratio_interval
from specbench.decode.requests import Generation
from specbench.errors import InputError
from specbench.simulate.arrivals import Stream, logged_stream, poisson_stream
from specbench.simulate.prefixes import Prefixes
from specbench.simulate.rounds import Rounds
from specbench.simulate.scheduler import Served
from specbench.simulate.server import ByLoad, Server
from specbench.simulate.traffic_settings import TrafficSettings
from specbench.system.terminal import three_digits

PLAIN = "plain"
USUAL_REQUESTS = 5000
USUAL_LOADS = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9)  # These are shares of plain decoding's capacity.
MARGIN = 4  # This many batches of requests warm the server up.
SPELLS = 10  # An interval takes this many stretches of a stream for independent.
PRECISION = 1.02  # A rate that is searched for is found within this factor.
IDLE, NEAR_CAPACITY = 1e-3, 0.95  # These are shares of the capacity.
# Under this share of the capacity no queue builds up, so this many requests show what slower steps do.
LIGHT, LIGHT_REQUESTS = 0.6, 1000
_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99}
_KEYS = {"latency": "latency", "ttft": "time_to_first_token", "tpot": "time_per_token", "itl": "itl"}
Row = dict[str, Any]


class Side:
    """Serves either plain decoding or the method. Searches and ranges use the stream `search`."""

    def __init__(self, name: str, server: Server, search: Stream, seed: int) -> None:
        self.name, self.server, self.search = name, server, search
        # Capacity is measured with a queue that never ends, over whole laps of the trace.
        trace, margin = len(server.tokens), MARGIN * server.max_batch
        count = math.ceil(max(4 * margin, 2000) / trace) * trace
        stream = poisson_stream(trace, count, margin, seed)
        self.saturated = server.serve(stream.requests, 0 * stream.times, margin)
        self.capacity = count / self.saturated.seconds  # requests a second
        self.probe = functools.cache(lambda rate: self._serve(search, rate))
        self.glance = functools.cache(lambda rate: self._serve(search.cut(LIGHT_REQUESTS), rate))

    def _serve(self, stream: Stream, rate: float) -> Served:
        return self.server.serve(stream.requests, stream.times / rate, stream.margin)

    def at_rate(self, stream: Stream, rate: float) -> tuple[Row, Served]:
        served = self.probe(rate) if stream is self.search else self._serve(stream, rate)
        row = {"rate": rate, "method": self.name, "predicted_sustained": rate < self.capacity}
        return row | _figures(served, len(served.tokens) / served.seconds), served

    def with_clients(self, stream: Stream, clients: int) -> tuple[Row, Served]:
        served = self.server.serve(stream.requests, np.zeros(clients), stream.margin)
        row = {"rate": None, "concurrency": clients, "method": self.name, "predicted_sustained": True}
        return row | _figures(served, clients / float(served.latency.mean())), served  # by Little's law

    def magnified(self, rate: float, slowdown: float) -> float:
        """Gives the factor on the mean latency if every step took `slowdown` times as long.

        That is the same server at a rate so much higher, on a slower clock.
        """
        if rate * slowdown >= self.capacity:
            return math.inf
        if slowdown == 1:
            return 1.0
        serve = self.glance if rate * max(slowdown, 1) < LIGHT * self.capacity else self.probe
        return slowdown * float(serve(rate * slowdown).latency.mean() / serve(rate).latency.mean())

    def rate_within(self, target_s: dict[str, float], share: float, slowdown: float) -> float:
        """Finds the highest rate at which that share of each time is within its target, or 0 if none is."""

        def meets(rate: float) -> bool:
            times = {name: _quantile(self.probe(rate), name, share) or 0 for name in target_s}
            return all(slowdown * times[name] <= most for name, most in target_s.items())

        least = IDLE * self.capacity
        return _last_rate(meets, least, self.capacity)[0] / slowdown if meets(least) else 0.0


def _quantile(served: Served, name: str, share: float) -> float | None:
    if name == "itl":
        return served.gaps.quantile(share) if served.gaps else None
    return float(np.quantile(values, share)) if len(values := getattr(served, name)) else None


def _mean(served: Served, name: str) -> float | None:
    if name == "itl":
        return served.gaps.mean() if served.gaps else None
    return float(values.mean()) if len(values := getattr(served, name)) else None


def _figures(served: Served, requests_per_s: float) -> Row:
    row: Row = {}
    for name, key in _KEYS.items():
        row[f"predicted_mean_{key}_s"] = _mean(served, name)
        row |= {f"predicted_{word}_{key}_s": _quantile(served, name, at) for word, at in _QUANTILES.items()}
    return row | {
        "predicted_requests_per_s": requests_per_s,
        "predicted_tokens_per_s": requests_per_s * float(served.tokens.mean()),
        "predicted_mean_batch": served.gaps.mean_batch,
        "predicted_preemptions_per_request": served.preemptions / len(served.tokens),
    }


def _last_rate(holds: Callable[[float], bool], low: float, high: float) -> tuple[float, float]:
    """Narrows a rate at which something holds, and a higher one at which it does not."""
    while high > PRECISION * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low, high


def predict_traffic(
    name: str,
    rounds: Rounds,
    generations: Sequence[Generation],
    cost: Cost,
    settings: TrafficSettings,
    seed: int,
    by_load: ByLoad | None = None,
) -> dict[str, Any]:
    """Gives the content of `traffic.json`. A request with no answer is left out."""
    if not len(answered := np.flatnonzero(rounds.counts)):
        raise InputError("No request has an answer, so there is no traffic; check workload.path.")
    rounds, generations = rounds.take(answered), [generations[place] for place in answered.tolist()]
    if by_load:
        by_load = ByLoad({key: each.take(answered) for key, each in by_load.rounds.items()}, by_load.table)
    doubts = settings.check(cost, rounds.proposer, rounds.draft_len, rounds.longest)
    cost = rounds.priced_by(cost).cost  # Its errors are those for this proposer.
    limits, count = settings.limits, settings.requests or USUAL_REQUESTS
    prefixes = Prefixes.of(generations) if settings.reuse_prefix else Prefixes.none(len(answered))
    batch = limits.batch_limit(cost)

    def poisson(count: int, clients: int = 0) -> Stream:
        return poisson_stream(len(answered), count, MARGIN * max(batch, clients), seed)

    if settings.arrivals == "log":
        stream, own_rate = logged_stream([each.request for each in generations])
    else:
        stream = poisson(count)
    search = poisson(USUAL_REQUESTS) if count > USUAL_REQUESTS else stream
    plain = Side(PLAIN, Server(cost, rounds.plain(), limits, prefixes), search, seed)
    ours = Side(name, Server(cost, rounds, limits, prefixes, by_load), search, seed)
    if settings.concurrency:
        rates: list[float] = []
        pairs = [_closed_loop(cost, plain, ours, poisson(count, each), each) for each in settings.concurrency]
    else:
        usual = [*(load * plain.capacity for load in USUAL_LOADS), USUAL_LOADS[-1] * ours.capacity]
        usual = [own_rate] if settings.arrivals == "log" else sorted({float(f"{each:.2g}") for each in usual})
        rates = settings.rates or usual
        pairs = [_open_loop(cost, plain, ours, stream, rate) for rate in rates]
    reused = float(prefixes.cached.sum() / rounds.prompts.sum())
    return {
        "method": name,
        "draft_len": rounds.draft_len,
        "draft_len_by_batch": ours.server.length_table(int(rounds.context.mean())),
        "tokens_per_round": float(rounds.emitted.mean()),
        "arrivals": "closed" if settings.concurrency else settings.arrivals,
        "requests": stream.counted,
        "max_batch": batch,
        "token_budget": limits.budget(cost),
        "reused_prompt_share": reused,
        "cost": cost.describe(),
        "predicted_plain_capacity": plain.capacity,
        "predicted_capacity": ours.capacity,
        "predicted_plain_capacity_range": list(predicted_range(plain.capacity, None, cost.time_error)),
        "predicted_capacity_range": list(predicted_range(ours.capacity, None, cost.speculative_time_error)),
        "predicted_stops_paying_at": _stops_paying_at(plain, ours, [row for _, row in pairs if row["rate"]]),
        "target": _within_target(cost, plain, ours, settings),
        "rows": [row for pair in pairs for row in pair],
        "caveats": caveats.merged(_caveats(cost, plain, ours, rates, reused, settings), doubts),
    }


def _compared(plain: tuple[Row, Served], ours: tuple[Row, Served], is_random: bool) -> tuple[Row, Row]:
    """Both sides meet the same requests, so their ratio is far less noisy than either."""
    theirs, row, before, after = plain[0], ours[0], plain[1].latency, ours[1].latency
    both = theirs["predicted_sustained"] and row["predicted_sustained"]
    spells = np.arange(len(after)) * SPELLS // len(after)
    for each, latencies in ((theirs, before), (row, after)):
        interval = ratio_interval(latencies, np.ones(len(spells)), spells)
        each["predicted_mean_latency_s_ci"] = interval if is_random and each["predicted_sustained"] else None
    speedup = float(before.mean() / after.mean())
    return theirs, row | {
        "predicted_latency_speedup": speedup if both else None,
        "predicted_latency_speedup_ci": ratio_interval(before, after, spells) if both and is_random else None,
        "predicted_pays": speedup > 1 + 1e-6 if both else row["predicted_sustained"],
    }


def _open_loop(cost: Cost, plain: Side, ours: Side, stream: Stream, rate: float) -> tuple[Row, Row]:
    pair = _compared(plain.at_rate(stream, rate), ours.at_rate(stream, rate), stream.margin > 0)
    return _with_ranges(cost, *pair, *(functools.partial(side.magnified, rate) for side in (plain, ours)))


def _closed_loop(cost: Cost, plain: Side, ours: Side, stream: Stream, clients: int) -> tuple[Row, Row]:
    """Slower steps only slow the clock, since the clients wait for them."""
    pair = _compared(plain.with_clients(stream, clients), ours.with_clients(stream, clients), True)
    return _with_ranges(cost, *pair, float, float)


def _with_ranges(cost: Cost, theirs: Row, row: Row, *magnified: Callable[[float], float]) -> tuple[Row, Row]:
    """Adds the figures for steps as much quicker and slower as the cost model may be wrong."""
    errors = cost.time_error, cost.speculative_time_error
    for each, factor, error in zip((theirs, row), magnified, errors, strict=True):
        each["predicted_mean_latency_s_range"] = None
        if each["predicted_sustained"]:
            factors = [factor(math.exp(sign * error)) for sign in (-1, 1)]
            each["predicted_mean_latency_s_range"] = _widened(each, "predicted_mean_latency_s", factors)
    row["predicted_latency_speedup_range"] = None
    if row["predicted_latency_speedup"]:  # Only the method's error relative to plain decoding counts.
        factors = [magnified[1](math.exp(sign * cost.error)) for sign in (1, -1)]
        row["predicted_latency_speedup_range"] = _widened(row, "predicted_latency_speedup", factors)
    return theirs, row


def _widened(row: Row, key: str, factors: list[float]) -> list[float | None]:
    """Joins the simulation's noise to the errors below and above. A latency that is not sustained is None."""
    low, high = (
        predicted_range(row[key], row[f"{key}_ci"], abs(math.log(factor)))[place]
        for place, factor in enumerate(factors)
    )
    return [low, high if high < math.inf else None]


def _stops_paying_at(plain: Side, ours: Side, rows: list[Row]) -> float | None:
    """Finds the rate above which speculation loses, which is 0 if it pays at no rate tried.

    There is none if it sustains more than plain decoding, and so pays to the end.
    """
    if ours.capacity > plain.capacity * (1 + 1e-6):
        return None

    def pays(rate: float) -> bool:
        return plain.probe(rate).latency.mean() > ours.probe(rate).latency.mean() * (1 + 1e-6)

    low = max((row["rate"] for row in rows if row["predicted_pays"]), default=None)
    probes = (load * ours.capacity for load in (*USUAL_LOADS[::-1], IDLE))
    if (low := low or next(filter(pays, probes), None)) is None:
        return 0.0
    return _last_rate(pays, low, min([ours.capacity, *(row["rate"] for row in rows if row["rate"] > low)]))[1]


def _within_target(cost: Cost, plain: Side, ours: Side, settings: TrafficSettings) -> Row | None:
    if not (target_s := settings.target_s):
        return None
    found: Row = {"seconds": target_s, "percentile": settings.target_percentile}
    for side, key, error in (
        (plain, "predicted_plain_rate", cost.time_error),
        (ours, "predicted_rate", cost.speculative_time_error),
    ):
        slowdowns = (math.exp(sign * error) for sign in (0, 1, -1))
        rate, low, high = (side.rate_within(target_s, found["percentile"] / 100, each) for each in slowdowns)
        found |= {key: rate, f"{key}_range": [min(low, rate), max(high, rate)]}
    return found


def _caveats(
    cost: Cost, plain: Side, ours: Side, rates: list[float], reused: float, keys: TrafficSettings
) -> Iterator[str]:
    if ours.server.priced.packs_rows:
        yield "The server is simulated. Confirm its figures with a load test."
    else:
        yield (
            "The server is simulated, and every row pays for the widest draft of its pass. An engine that "
            "packs uneven drafts does better in large batches."
        )
    if cost.kind == "ratio":
        yield "With cost.c, a second here is one pass of the target, whatever the batch or the prompt."
    elif ours.server.priced.draft_len and ours.server.priced.drafts_for_free:
        yield FREE_LOOKUPS
    if cost.memory is None and keys.cache_tokens is None:
        yield "Memory did not limit the batch, since its size is not known. Set traffic.cache_tokens."
    if reused:
        yield (
            f"{reused:.1%} of the prompts' tokens come from the prefix cache, which is taken never to be "
            "evicted. traffic.reuse_prefix=false gives the other extreme."
        )
    if max(keys.concurrency or [0]) > ours.server.max_batch:
        yield f"At most {ours.server.max_batch} requests run at once (traffic.max_batch); the rest wait."
    for side, name in ((plain, "plain decoding"), (ours, "speculation")):
        if side.saturated.waited_for_memory:
            batch = three_digits(side.saturated.gaps.mean_batch)
            yield f"Memory limits the batch of {name}, to {batch} on average."
        if beyond := [three_digits(rate) for rate in rates if rate >= side.capacity]:
            yield (
                f"A rate of {beyond[0]} or more cannot be sustained by {name}: the queue grows without "
                "end, so its latencies there only reflect how many requests were simulated."
            )
        if near := [three_digits(rate) for rate in rates if NEAR_CAPACITY <= rate / side.capacity < 1]:
            yield f"A rate of {near[0]} is so near the capacity of {name} that its latencies are rough."
