"""Opens the model that --model names, for evaluation or as the start of training."""

from pathlib import Path

from jax_flashattn.models import LanguageModel, ModelConfig, load_model

from . import device
from .errors import UserError, as_user_error
from .options import EvaluationOptions, TrainingOptions


def load(
    source: str | Path, config_class: type[ModelConfig], options: TrainingOptions | EvaluationOptions
) -> LanguageModel:
    """Config fields that were given as flags replace the saved ones."""
    with as_user_error(ValueError):
        model = load_model(source, **device.model_options(options), **options.config_fields)
    if type(model.config) is not config_class:
        script = "train" if isinstance(options, TrainingOptions) else "eval"
        model_type = model.config.model_type
        raise UserError(f"{source} is a {model_type} model; use {script}_{model_type}_wikitext103.py.")
    return model
