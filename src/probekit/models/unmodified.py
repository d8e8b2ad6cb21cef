"""Whether a model that the user has loaded computes what a plain network with its weights does.

In half precision, a steering vector can be as small as the rounding of another kernel. So no tolerance can tell the
two apart, and the comparison is exact.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from probekit.models.runners.choice import logits_agree

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HARMLESS_HOOKS = ("transformers", "accelerate", "nnsight")  # packages whose hooks only carry values
_OTHER_KERNELS = ("transformer_lens", "liger_kernel", "probekit")  # they compute the same, with other rounding


@torch.no_grad()
def computes_the_same(ours: Any, theirs: Any) -> bool:
    with _evaluating(theirs):
        expected = _logits(theirs)
        if not _rounds_otherwise(theirs):
            return _equal(_logits(ours), expected, theirs)
        with _without_hooks(theirs):
            unhooked = _equal(_logits(theirs), expected, theirs)
        return unhooked and logits_agree(_logits(ours), expected, ours.dtype == torch.float32)


def has_hooks(network: Any) -> bool:
    hooks = (hook for module in network.modules() for name in _HOOKS for hook in getattr(module, name).values())
    return any(_package(hook) not in _HARMLESS_HOOKS for hook in hooks)


def _logits(network: Any) -> Tensor:
    """Of a prompt, and of one token alone, since some hooks act only while a model is generating."""
    ids = torch.arange(8, 24, device=network.device)[None]
    return torch.cat([network(input_ids=each, use_cache=False).logits[0].float() for each in (ids, ids[:, :1])])


def _equal(found: Tensor, expected: Tensor, theirs: Any) -> bool:
    """Some GPU kernels, such as those that add up experts, do not even give the same values twice."""
    if torch.equal(found, expected):
        return True
    return not expected.is_cpu and bool((found - expected).norm() <= 4 * (_logits(theirs) - expected).norm())


def _rounds_otherwise(network: Any) -> bool:
    forwards = [module.forward for module in network.modules()]
    compiled = any(hasattr(forward, "_torchdynamo_orig_callable") for forward in forwards)
    return compiled or getattr(network, "use_kernels", False) or any(_package(f) in _OTHER_KERNELS for f in forwards)


def _package(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]


@contextmanager
def _evaluating(network: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for module in network.modules():
            undo.callback(setattr, module, "training", module.training)
        network.eval()
        yield


@contextmanager
def _without_hooks(network: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for module in network.modules():
            for hooks in (getattr(module, name) for name in _HOOKS):
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield
