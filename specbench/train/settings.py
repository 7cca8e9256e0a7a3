"""The `train.*` keys say how a head is trained."""

import dataclasses
from typing import Self

from specbench.errors import InputError, require_choice, require_flag, require_int, require_number
from specbench.pretrained.architecture import Architecture
from specbench.proposers.heads.spec import HeadSpec
from specbench.proposers.heads.speculators import USUAL_DRAFT_VOCAB

LOSSES = ("ce", "tv", "lk", "lk_hybrid")
LARGE = 2048  # a target at least this wide gets the published heads' sizes
_COUNTS = ("steps", "depth", "layers", "draft_vocab", "row_tokens", "batch_tokens", "evaluations")


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    """These are the `train.*` config keys. A field that is None gets a default that suits the target."""

    steps: int | None = None
    epochs: float = 3.0
    loss: str = "lk_hybrid"
    optimizer: str = "adamw"
    learning_rate: float | None = None
    weight_decay: float = 0.1
    depth: int | None = None
    layers: int | None = None
    draft_vocab: int | None = None
    row_tokens: int | None = None
    batch_tokens: int | None = None
    held_out: float = 0.05
    evaluations: int = 10
    regenerate: bool = False
    keep_features_gb: float | None = None
    foreign_answers: str = "regenerate"

    def __post_init__(self) -> None:
        for key in _COUNTS:
            if getattr(self, key) is not None or key == "evaluations":
                most = 64 if key in ("depth", "layers") else None
                require_int(f"train.{key}", getattr(self, key), 0 if key == "steps" else 1, most)
        require_choice("train.loss", self.loss, LOSSES)
        require_choice("train.optimizer", self.optimizer, ("adamw", "muon"))
        require_choice("train.foreign_answers", self.foreign_answers, ("regenerate", "keep"))
        require_flag("train.regenerate", self.regenerate)
        require_number("train.epochs", self.epochs, 0, above=True)
        require_number("train.held_out", self.held_out, 0, 0.5, above=True)
        require_number("train.weight_decay", self.weight_decay, 0)
        if self.learning_rate is not None:
            require_number("train.learning_rate", self.learning_rate, 0, above=True)
        if self.keep_features_gb is not None:
            require_number("train.keep_features_gb", self.keep_features_gb, 0)

    def suited_to(self, target: Architecture, kind: type[HeadSpec]) -> Self:
        """Fills in the defaults that follow from the target's size and the kind of head."""
        if kind.whole_vocabulary and (self.draft_vocab or target.vocab_size) < target.vocab_size:
            raise InputError(
                "Engines run such a head only over the whole vocabulary; unset train.draft_vocab."
            )
        usual_vocab = min(8 * target.features, USUAL_DRAFT_VOCAB)
        defaults = {
            "learning_rate": min(1 / target.features, 0.01),
            **kind.usual_design(large=target.features >= LARGE),
            "draft_vocab": target.vocab_size if kind.whole_vocabulary else usual_vocab,
            "batch_tokens": max(2 * target.features, 512),
        }
        unset = {key: value for key, value in defaults.items() if getattr(self, key) is None}
        return dataclasses.replace(self, **unset)  # type: ignore[arg-type]
