"""What every variant's config has, and the table from `model_type` to its class."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from flax import nnx

from ._layers import Mixer, Runtime

_VARIANTS: dict[str, type["ModelConfig"]] = {}


def variants() -> dict[str, type["ModelConfig"]]:
    """Each variant's config class, by `model_type`."""
    return dict(_VARIANTS)


def field(default: Any, doc: str, *, at_least: float | None = None, below: float | None = None) -> Any:
    """A config field. `doc` becomes its flag's help. A number must be positive unless `at_least` is given."""
    return dataclasses.field(default=default, metadata={"doc": doc, "at_least": at_least, "below": below})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(abc.ABC):
    """A variant is a subclass: it names its `model_type`, adds its fields and makes the layers of a block."""

    model_type: ClassVar[str]
    learned_positions: ClassVar[bool] = False

    vocab_size: int = field(50257, "tokens in the vocabulary")
    hidden_size: int = field(512, "width of the residual stream")
    num_hidden_layers: int = field(6, "number of blocks", below=10_000)
    num_heads: int = field(8, "query heads")
    max_position_embeddings: int = field(1024, "context length", at_least=2)
    norm_eps: float = field(1e-5, "epsilon of the norms")
    dropout: float = field(0.1, "dropout on the embedding and on each branch's output", at_least=0, below=1)
    tie_word_embeddings: bool = field(True, "use the token embedding as the output layer")
    initializer_range: float = field(0.02, "standard deviation of the initial weights")

    def __init_subclass__(cls) -> None:
        if "model_type" in vars(cls) and _VARIANTS.setdefault(cls.model_type, cls) is not cls:
            raise ValueError(
                f"model_type {cls.model_type!r} is taken by {_VARIANTS[cls.model_type].__name__}."
            )

    def __post_init__(self) -> None:
        for spec in dataclasses.fields(self):
            _check_field(spec, getattr(self, spec.name))

    def _require_multiple(self, name: str, of: str) -> None:
        if getattr(self, name) % getattr(self, of):
            raise ValueError(
                f"{name} is {getattr(self, name)}; expected a multiple of {of}, {getattr(self, of)}."
            )

    def _layers_in(self, name: str) -> set[int]:
        """The layers that the field `name` lists."""
        text = getattr(self, name)
        layers = [] if text == "none" else text.split(",")
        if not all(layer.strip().isdecimal() and int(layer) < self.num_hidden_layers for layer in layers):
            raise ValueError(
                f"{name} is {text!r}; expected 'none', or layers from 0 to {self.num_hidden_layers - 1} "
                "with commas between."
            )
        return set(map(int, layers))

    # The layers of a block.

    @abc.abstractmethod
    def _make_norm(self, rngs: nnx.Rngs) -> nnx.Module:
        """A norm of the residual stream, in float32."""

    @abc.abstractmethod
    def _make_mixer(self, layer: int, runtime: Runtime, rngs: nnx.Rngs) -> Mixer:
        """The module through which positions exchange information."""

    @abc.abstractmethod
    def _make_feed_forward(self, runtime: Runtime, rngs: nnx.Rngs) -> nnx.Module:
        """A module from x to (y, a scalar to add to the training loss)."""

    def _initializer(self, *, residual: bool = False) -> nnx.Initializer:
        """Layers that write to the residual stream start smaller, so that it does not grow with depth."""
        shrink = math.sqrt(2 * self.num_hidden_layers) if residual else 1
        return nnx.initializers.normal(self.initializer_range / shrink)

    # A variant that the hub knows overrides these, to be stored under the hub's names.

    def _for_saving(self) -> Self:
        return self

    def _to_stored(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def _from_stored(cls, model_type: str, stored: Mapping[str, Any]) -> Self:
        if unknown := set(stored) - {spec.name for spec in dataclasses.fields(cls)}:
            raise ValueError(f"{cls.__name__} has no field {', '.join(sorted(unknown))}.")
        return cls(**stored)

    def _export_weights(self, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return weights

    def _ignores_stored(self, name: str) -> bool:
        """Whether a stored tensor is no weight, and is left unread."""
        return False

    def _import_weights(self, stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return stored


def _check_field(spec: dataclasses.Field[Any], value: Any) -> None:
    kind: Any = type(spec.default)
    if type(value) is not kind and not (kind is float and type(value) is int):
        raise ValueError(f"{spec.name} is {value!r}; expected a value of type {kind.__name__}.")
    if isinstance(value, bool | str):
        return
    at_least, below = spec.metadata["at_least"], spec.metadata["below"]
    if not (value > 0 if at_least is None else value >= at_least) or not value < (below or math.inf):
        low = "above 0" if at_least is None else f"of at least {at_least}"
        raise ValueError(
            f"{spec.name} is {value}; expected a number {low}{f', below {below}' if below else ''}."
        )
