"""The memory that a job's devices have free."""

import torch

from probekit.core.resources import Capacity
from probekit.models.devices import free_memory
from probekit.models.model import Model


def device_capacity(*devices: torch.device, weights_loaded: bool = False) -> Capacity:
    return Capacity(devices[0].type == "cuda", sum(map(free_memory, devices)), weights_loaded)


def capacity(model: Model) -> Capacity:
    return device_capacity(*model.devices, weights_loaded=model.is_loaded)
