"""Every name, signature, command and option of an earlier release's manual still exists."""

import tomllib
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name

import pytest

from segment.cli import main
from segment.cli.cohort import bids_app

INTERFACE = tomllib.loads(Path(__file__).with_name("interface_0_1_0.toml").read_text())


@pytest.mark.parametrize(("name", "parameters"), INTERFACE["signatures"].items())
def test_a_released_call_binds_to_the_same_parameters_and_defaults(name, parameters):
    released = list(signature(eval(f"lambda {parameters}: None")).parameters.values())
    current = {k: p for k, p in signature(resolve_name(name)).parameters.items() if k != "self"}
    positional = [p.name for p in released if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert [k for k, p in current.items() if p.kind is p.POSITIONAL_OR_KEYWORD][
        : len(positional)
    ] == positional
    for parameter in released:
        default = current.pop(parameter.name).default
        assert parameter.default in (parameter.empty, ..., default), parameter
    assert all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in current.values())


@pytest.mark.parametrize(("name", "options"), INTERFACE["options"].items())
def test_a_released_command_keeps_its_options(name, options):
    command = bids_app if name == "segment-bids" else main.get_command(None, name)
    assert set(options.split()) <= {*parameter.opts for parameter in command.params}


@pytest.mark.parametrize(("name", "attributes"), INTERFACE["attributes"].items())
def test_a_released_module_or_class_keeps_its_attributes(name, attributes):
    owner = resolve_name(name)
    assert set(attributes.split()) <= {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
