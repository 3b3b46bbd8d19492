"""Language models on the library's operators: one `*Config` per variant, and the model built from it."""

from ._config import ModelConfig, variants
from ._generation import generate
from ._gpt2 import GPT2Config
from ._kda import KDAConfig, NKDAConfig, SKDAConfig, SNKDAConfig
from ._language_model import LanguageModel
from ._llama import LlamaConfig
from ._mesh import MESH_AXES, TOKEN_SPEC, weight_spec
from ._moe import MoEConfig
from ._rotary import RotaryConfig
from ._saving import find_model_file, load_model, save_model

__all__ = [
    "MESH_AXES",
    "TOKEN_SPEC",
    "GPT2Config",
    "KDAConfig",
    "LanguageModel",
    "LlamaConfig",
    "MoEConfig",
    "ModelConfig",
    "NKDAConfig",
    "RotaryConfig",
    "SKDAConfig",
    "SNKDAConfig",
    "find_model_file",
    "generate",
    "load_model",
    "save_model",
    "variants",
    "weight_spec",
]
