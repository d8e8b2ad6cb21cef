"""The model that a command's options name."""

from probekit.commands.options import ModelOptions
from probekit.models.model import Model


def open_model(options: ModelOptions) -> Model:
    return Model(options.model, options.revision, options.device, options.dtype)
