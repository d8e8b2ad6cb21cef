"""The public interface as plain data: names, signatures and flags."""

import inspect
import re
from pathlib import Path

import probekit
from released.commands import call

_PROTOCOLS = {"__iter__", "__next__", "__enter__", "__exit__", "_repr_html_", "_repr_pretty_"}


def parameters(function):
    """Each parameter's kind and default, in order. A required one has no default."""
    return {
        name: {"kind": each.kind.name} | ({} if each.default is each.empty else {"default": _plain(each.default)})
        for name, each in inspect.signature(function).parameters.items()
    }


def _plain(value):
    return list(value) if isinstance(value, tuple) else str(value) if isinstance(value, Path) else value


def public_objects():
    """One of each class that the functions return. The working folder must hold the released outputs."""
    store = probekit.open_store("run/activations/test.zarr")
    stores = {"stores": "run/activations/train.zarr", "test": "run/activations/test.zarr"}
    settings = {"signals": "mlp", "layers": -1, "select": "pooled", "cut_off": "wrong", "seed": 3, "device": "cpu"}
    return {
        "Store": store,
        "Probe": probekit.load_probe("run/probe"),
        "Results": probekit.probe(**stores, **settings, out="probe"),
        "Monitor": probekit.monitor(model="model", probe="run/probe", prompt="How many?", device="cpu"),
        "LinearProbe": probekit.LinearProbe(device="cpu").fit(store.features("mlp", 0), store.traces.index % 2),
    }


def members(instance):
    """The parameters of each method, and None for each attribute. Those that other libraries give are left out."""
    foreign = [base for base in type(instance).__mro__ if not base.__module__.startswith("probekit")]
    own = set(dir(instance)).difference(*map(dir, foreign)) | (_PROTOCOLS & vars(type(instance)).keys())
    public = {name for name in own if not re.fullmatch(r"_.*|set_\w+_request", name)}  # scikit-learn makes the latter
    values = {name: getattr(instance, name) for name in sorted(public | (_PROTOCOLS & own))}
    return {name: parameters(value) if callable(value) else None for name, value in values.items()}


def words_for(name, flag, values=None):
    """A flag as it is typed. Its value is one that it takes, but names no real file or model."""
    if flag["type"] == "bool":
        return [name]
    values = values or [flag.get("choices", [{"int": "3", "float": "0.5", "str": "./missing"}[flag["type"]]])[0]]
    return [name, *values] if name.startswith("--") else values


def command_line(command, flags, given=None, values=None):
    """The command with its required flags, and with one more."""
    words = [command]
    for name, flag in sorted(flags.items(), key=lambda item: item[0].startswith("--")):  # positionals first
        if flag["required"] or name == given:
            words += words_for(name, flag, values if name == given else None)
    return words


def allowed_values(command, flags, name):
    """A flag's choices or its least value, as the command states them when it refuses another."""
    status, _, message = call(command_line(command, flags, name, ["-1000"]))
    if status == 2 and (found := re.search(rf"{name} has no choice .* Pick from: (.*)\.", message)):
        return {"choices": found[1].split(", ")}
    if status == 2 and (found := re.search(rf"{name} must be at least (\S+),", message)):
        return {"least": float(found[1])}
    return {}
