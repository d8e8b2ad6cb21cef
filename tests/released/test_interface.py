"""Every released name, keyword and flag still works. More may be added."""

import json
from contextlib import chdir

import pytest
from sklearn.base import is_classifier

import probekit
from probekit.cli.main import _parser
from released.commands import FROZEN, call, unpack
from released.interface import allowed_values, command_line, parameters, public_objects

RELEASED = json.loads((FROZEN / "interface.json").read_text())
UNDOCUMENTED = {("Probe", "bias"), ("Probe", "centre"), ("Probe", "weight")}  # so never promised
TYPED = {"int": (["3", "-1"], [3, -1]), "float": (["0.5", "2"], [0.5, 2.0]), "str": (["a", "7"], ["a", "7"])}


def assert_takes_the_same_calls(function, released):
    today = parameters(function)
    assert released.keys() <= today.keys()
    positional = [name for name, each in released.items() if each["kind"] != "KEYWORD_ONLY"]
    assert list(today)[: len(positional)] == positional
    for name, each in released.items():
        assert today[name]["kind"] in (each["kind"], "POSITIONAL_OR_KEYWORD"), name
        if "default" in each:
            assert (name, repr(today[name].get("default", "required"))) == (name, repr(each["default"]))
    added = {name: each for name, each in today.items() if name not in released and "VAR" not in each["kind"]}
    assert [name for name, each in added.items() if "default" not in each] == []


def test_the_names():
    assert set(RELEASED["names"]["dir"]) <= set(dir(probekit))
    assert set(RELEASED["names"]["__all__"]) <= set(probekit.__all__)
    assert "eval" not in probekit.__all__  # or `from probekit import *` would replace Python's own
    assert issubclass(probekit.ProbekitError, ValueError)
    assert call(["--version"]) == (0, f"probekit {probekit.__version__}\n", "")


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_functions_parameters(name):
    assert_takes_the_same_calls(getattr(probekit, name), RELEASED["functions"][name])


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    with chdir(unpack(tmp_path_factory.mktemp("objects"))):
        yield public_objects()


@pytest.mark.parametrize("name", RELEASED["classes"])
def test_a_classs_attributes_and_methods(objects, name):
    for member, released in RELEASED["classes"][name].items():
        if (name, member) in UNDOCUMENTED:
            continue
        value = getattr(objects[name], member)
        if released is None:
            assert not callable(value), member
        else:
            assert_takes_the_same_calls(value, released)


def test_results_are_dicts_and_probes_are_classifiers(objects):
    assert isinstance(objects["Results"], dict)
    assert is_classifier(objects["Probe"]) and is_classifier(objects["LinearProbe"])


def keyword(flag):
    return flag.removeprefix("--").replace("-", "_")


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_each_flag_is_parsed_to_its_keyword_and_type(command):
    """A flag that is left out is not passed on, so its default is the function's."""
    flags, parser = RELEASED["commands"][command], _parser()
    required = {"command"} | {keyword(name) for name, flag in flags.items() if flag["required"]}
    assert vars(parser.parse_args(command_line(command, flags))).keys() - {"json"} == required
    for name, flag in flags.items():
        if flag["type"] == "bool":
            assert getattr(parser.parse_args(command_line(command, flags, name)), keyword(name)) is True
            continue
        words, values = (flag["choices"], flag["choices"]) if "choices" in flag else TYPED[flag["type"]]
        count = len(words) if flag["several"] else 1
        parsed = getattr(parser.parse_args(command_line(command, flags, name, words[:count])), keyword(name))
        assert (name, repr(list(parsed) if isinstance(parsed, list) else [parsed])) == (name, repr(values[:count]))
        if flag["several"] and name.startswith("--"):  # given twice, it keeps both
            twice = parser.parse_args([*command_line(command, flags, name, words[:1]), name, words[1]])
            assert list(getattr(twice, keyword(name))) == values[:2]


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_required_flags_are_asked_for(command, capsys):
    flags, parser = RELEASED["commands"][command], _parser()
    for name in (name for name, flag in flags.items() if flag["required"]):
        with pytest.raises(SystemExit, match="2"):
            parser.parse_args(command_line(command, {other: flags[other] for other in flags if other != name}))
        assert "required" in capsys.readouterr().err


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_each_flag_keeps_its_choices_and_its_least_value(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = RELEASED["commands"][command]
    for name, flag in flags.items():
        if "choices" in flag:
            assert set(flag["choices"]) <= set(allowed_values(command, flags, name).get("choices", ())), name
        if "least" in flag:
            assert (name, allowed_values(command, flags, name)) == (name, {"least": flag["least"]})
    assert not list(tmp_path.iterdir())
