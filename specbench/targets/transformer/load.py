"""Builds a transformer from a Hugging Face checkpoint."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from specbench.errors import InputError, require_choice, require_int
from specbench.pretrained.architecture import Architecture
from specbench.pretrained.config_reader import ConfigReader
from specbench.pretrained.families import read_architecture
from specbench.pretrained.hub import Snapshot, fetch, read_json
from specbench.pretrained.quantization import read_quantization
from specbench.pretrained.tokenizer import load_tokenizer
from specbench.system.fit import require_room
from specbench.targets.transformer.checkpoint import Reader, open_checkpoint, tensor_shapes
from specbench.targets.transformer.kernels import choose_kernels
from specbench.targets.transformer.kernels.xla import Kernels
from specbench.targets.transformer.mesh import Placement, make_placement
from specbench.targets.transformer.model import Transformer
from specbench.targets.transformer.network import Network, make_weights

DTYPES = ("auto", "float32", "bfloat16")


def load_hf(
    name: str | Path,
    dtype: str = "auto",
    revision: str | None = None,
    max_context: int | None = None,
    mesh: dict[str, int] | None = None,
    kernels: str | Kernels = "auto",
) -> Transformer:
    """Loads a Hugging Face checkpoint as a target, with its tokenizer.

    `name` is a hub name or a folder. `dtype="auto"` is bfloat16, unless the checkpoint is in float32.

    `kernels` is "auto", which suits the device, a name such as "native", "gpu" or "xla", or a kernel set.
    """
    name = str(name) if isinstance(name, Path) else name
    require_choice(f"The dtype of {name}", dtype, DTYPES)
    arch, config, described = describe(name, revision)
    context, placement = context_limit(max_context, arch, name), make_placement(mesh, arch, name)
    choose_kernels(kernels, name, dtype, bool(placement.mesh))  # a refusal comes before a download
    ends = _eos_ids(described.folder, config, name)
    require_weights_room(name, arch, "bfloat16" if dtype == "auto" else dtype, placement)  # before a download
    # By commit from here on, so that every file is of one revision.
    tokenizer = load_tokenizer(name, described.revision, optional=True)
    turn_end = tokenizer.markup.end if tokenizer else None
    if turn_end is not None and turn_end not in ends and turn_end < arch.vocab_size:
        ends = (*ends, turn_end)  # many a chat model has kept its base model's config
    quantization = read_quantization(ConfigReader(config, f"config.json of {name}"))
    checkpoint = open_checkpoint(name, described.revision, arch, quantization)
    if dtype == "auto":
        dtype = "float32" if checkpoint.is_float32 else "bfloat16"
    require_weights_room(name, arch, dtype, placement)
    kernels = choose_kernels(kernels, name, dtype, bool(placement.mesh))
    weights = make_weights(arch, Reader(checkpoint, jnp.dtype(dtype), kernels, placement))
    network = Network(weights, arch, kernels, placement)
    notes = (quantization.caveat(name, dtype),) if quantization else ()
    specs = weight_specs(network)
    return Transformer(network, name, context, specs, ends, described.revision, tokenizer, notes=notes)


def describe(name: str, revision: str | None) -> tuple[Architecture, dict[str, Any], Snapshot]:
    """Reads a model's config without its weights. A multimodal one gets its text model's keys too."""
    described = fetch(name, ["config.json", "generation_config.json"], revision)
    if not (described.folder / "config.json").exists():
        raise InputError(f"{name} has no config.json; name a model saved in the format of transformers.")
    config = read_json(described.folder / "config.json", f"config.json of {name}")
    arch, text = read_architecture(config, f"config.json of {name}"), config.get("text_config")
    stated = {key: value for key, value in config.items() if value is not None}
    return arch, (text if isinstance(text, dict) else {}) | stated, described


def require_weights_room(name: str, arch: Architecture, dtype: str, placement: Placement) -> None:
    """Refuses weights that do not fit. Tensor parallelism splits them, and data parallelism copies them."""
    parameters = sum(map(math.prod, tensor_shapes(arch).values()))
    remedies = ["Choose a smaller model"]
    if dtype == "float32":
        remedies.append("set its dtype to bfloat16")
    if jax.default_backend() != "cpu":
        remedies.append("use tensor parallelism, with target.mesh.tensor")
    need = parameters * jnp.dtype(dtype).itemsize / placement.shards("heads")
    require_room(f"the weights of {name} in {dtype}", need, f"{', or '.join(remedies)}.", placement.devices)


def context_limit(max_context: int | None, arch: Architecture, name: str) -> int:
    if max_context is None:
        return arch.context
    return require_int(f"The max_context of {name}", max_context, 2, arch.context)


def weight_specs(network: Network) -> tuple[PartitionSpec, ...]:
    return tuple(getattr(leaf.sharding, "spec", PartitionSpec()) for leaf in jax.tree.leaves(network))


def _eos_ids(folder: Path, config: dict[str, Any], name: str) -> tuple[int, ...]:
    file, given = "generation_config.json", None
    if (folder / file).exists():
        given = read_json(folder / file, f"{file} of {name}").get("eos_token_id")
    if given is None:
        file, given = "config.json", config.get("eos_token_id")
    listed = [] if given is None else given if isinstance(given, list) else [given]
    return tuple(require_int(f"{file} of {name}: eos_token_id", token, 0) for token in listed)
