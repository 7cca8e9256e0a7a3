"""Fits the constants of devices and engines, and measures their errors on what each fit left out.

    python -m benchmarks.engines.fit DATA

DATA holds `engines/`, with aiconfigurator's kernel timings and `served.csv`, and `configs/`, with a folder
OWNER--NAME for each served model. It rewrites conf/cost/, conf/engines.yaml and results/published/engine_*.
docs/measurements/engines.md describes the data and the method. It takes two minutes.
"""

import argparse
import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from benchmarks.engines.kernels import fit_device, fit_products, read_timings
from benchmarks.engines.overheads import ENGINES, Problem, engines_of
from benchmarks.engines.report import COVERED, RANGED_BY, publish, range_of
from benchmarks.engines.settings import read_published, read_served, series_of
from specbench.config import CONF_DIR
from specbench.cost.device import Kernels
from specbench.cost.presets import ENGINES_FILE, device_presets, measured_presets, nearest, read_kernels
from specbench.system.files import atomic_write


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    return float(f"{value:.3g}") if isinstance(value, float) else value


def rewrite(path: Path, values: dict[str, Any]) -> None:
    """Replaces the end of a YAML file, from the first key of `values` on."""
    kept = path.read_text().partition(f"\n{next(iter(values))}:")[0]
    with atomic_write(path) as file:
        file.write(
            f"{kept}\n{yaml.safe_dump(rounded(values), sort_keys=False, default_flow_style=None)}".encode()
        )


def fit_kernels(data: Path) -> dict[str, Kernels]:
    timings, fitted = read_timings(data / "engines"), {}
    for name, preset in measured_presets().items():
        kernels, errors = fit_device(timings, preset)
        values = rounded(dataclasses.asdict(kernels))
        rewrite(CONF_DIR / f"cost/{name}.yaml", {"kernels": values})
        fitted[name] = read_kernels(values)
        print(f"Median errors of {name}'s kernels:", ", ".join(f"{k} {v:.0%}" for k, v in errors.items()))
    for name, (matrix, error) in fit_products(device_presets()).items():
        own = device_presets()[name]["kernels"] | {"matrix": dataclasses.asdict(matrix)}
        rewrite(CONF_DIR / f"cost/{name}.yaml", {"kernels": own})
        print(f"Median error of {name}'s products: {error:.0%}")
    return fitted


def read_settings(data: Path) -> pd.DataFrame:
    """Gives every setting that its devices have room for. Those of `fitted` may enter a fit."""
    table = pd.concat([read_published(), read_served(data)], ignore_index=True).assign(
        fitted=True, family="", plain=False
    )
    for each in series_of(table):
        table.loc[each.index, ["family", "plain"]] = each.cost.target.sizes.family, each.is_plain
        table.loc[each.index, "fitted"] = each.fits_in_memory()
    table = table[table.fitted]
    few = table[(table.kind == "served") & (table.batch <= 8)].assign(fitted=False)
    # With more clients, a first token also waits for other prompts.
    first_tokens = few.assign(kind="first_token", measured=few.ttft_ms)[few.batch <= 4]
    return pd.concat([table, few.assign(kind="step", measured=few.tpot_ms), first_tokens], ignore_index=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("results/published"))
    options = parser.parse_args()
    kernels, table = fit_kernels(options.data), read_settings(options.data)
    whole, fitted = Problem(table, series_of(table), kernels), table[table.fitted]  # These come first.
    fitting = Problem(fitted, series_of(fitted), kernels)
    constants = np.vectorize(rounded)(fitting.fit(np.ones(len(fitted), bool)))
    table["predicted"] = whole.predict(constants)

    speedups, presets = table[table.kind == "speedup"], measured_presets()
    for key, among in (("model", table), ("device", table), ("task", speedups), ("drafter", speedups)):
        for value in among[key].unique():
            own, without = table[key] == value, fitting.fit((fitted[key] != value).to_numpy())
            table.loc[own, f"without_{key}"] = whole.predict(without, own)[own]
            if key == "device":
                others = {name: preset for name, preset in presets.items() if name != value}
                relative = kernels[nearest(presets[value]["bandwidth"], presets[value]["flops"], others)]
                table.loc[own, "without_kernels"] = whole.predict(without, own, relative)[own]
            print(f"Left out the {key} {value}.", flush=True)

    # What is not measured adds as much error as a prediction moves when it must borrow that part.
    unused = ENGINES.index(*set(ENGINES) - set(speedups.engine))
    borrowed = {
        "device": [whole.predict(constants, kernels=each) for each in kernels.values()],
        "family": [table.without_model],
        "engine": [whole.predict(constants[[unused] * len(ENGINES)])],
    }
    times = table.fitted & table.kind.isin(["step", "served"])
    errors = {
        "speedup": errors_of(table, table.kind == "speedup", RANGED_BY, borrowed),
        "time": errors_of(table, times, ("model", "device"), borrowed),
    }
    # Each engine's speedups come from one device, so a fit without it never saw that engine speculate.
    of_speedup, unseen = errors["speedup"], range_of(table[table.kind == "speedup"], ("device",))
    missing = math.sqrt(max(unseen**2 - of_speedup["held_out"] ** 2, 0))
    of_speedup["added"]["engine"] = max(of_speedup["added"]["engine"], missing)
    engines = {name: dataclasses.asdict(each) for name, each in engines_of(constants).items()}
    rewrite(ENGINES_FILE, {"engines": engines, "errors": errors})
    publish(table, options.output)


def errors_of(
    table: pd.DataFrame, rows: pd.Series, left_out: tuple[str, ...], borrowed: dict[str, list[Any]]
) -> dict[str, Any]:
    own = table[rows]

    def moved(predictions: list[Any]) -> float:
        return float(
            np.quantile([np.abs(np.log(each[rows] / own.predicted)) for each in predictions], COVERED)
        )

    return {
        "held_out": range_of(own, left_out),
        "added": {key: moved(predictions) for key, predictions in borrowed.items()},
        "measured": {"device": list(measured_presets())}
        | {k: sorted(set(own[k])) for k in ("family", "engine")},
    }


if __name__ == "__main__":
    main()
