"""The names that programs rely on, as JSON. It runs against the released commit and against this one."""

import inspect
from enum import EnumType
from typing import Literal, get_args, get_origin

import typer

import pointworld_assets
from pointworld_assets.cli.app import app
from pointworld_assets.workspace.settings import Settings


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in listed]


def exports():
    found = {}
    for name in pointworld_assets.__all__:
        owner = getattr(pointworld_assets, name)
        if isinstance(owner, type) and issubclass(owner, Exception):
            found |= {f"{name} is a {base.__name__}": [] for base in owner.__mro__}
            continue
        found[name] = parameters(owner)
        for member in (member for member in dir(owner) if not member.startswith("_")):
            value = getattr(owner, member)
            found[f"{name}.{member}"] = parameters(value) if inspect.isfunction(value) else []
    return found


def choices(parameter):
    kind = parameter.type_descriptor.annotation
    if isinstance(kind, EnumType):
        return [member.value for member in kind]
    return get_args(kind) if get_origin(kind) is Literal else []


def commands(command, path=""):
    for parameter in command.params:
        is_flag = parameter.opts[0].startswith("-")
        for flag in [*parameter.opts, *parameter.secondary_opts] if is_flag else ["ARGUMENT"]:
            yield f"{path} {flag}".strip()
            yield from (f"{path} {flag} {choice}".strip() for choice in choices(parameter))
    for name, child in getattr(command, "commands", {}).items():
        yield f"{path} {name}".strip()
        yield from commands(child, f"{path} {name}")


def dagster_names():
    from pointworld_assets.definitions import defs

    for spec in defs.resolve_all_asset_specs():
        name = spec.key.to_user_string()
        yield f"asset {name} in {spec.group_name} by {spec.partitions_def and spec.partitions_def.name}"
        yield from (f"asset {name} after {dep.asset_key.to_user_string()}" for dep in spec.deps)
    for asset in defs.assets:
        yield f"op {asset.op.name} in pool {asset.op.pool}"
        yield from (f"check {key.to_user_string()}" for key in asset.check_keys)
        config = getattr(asset.op.config_schema.config_type, "fields", {})
        yield from (f"config {asset.op.name}.{field}" for field in config)
    for kind in ("jobs", "sensors", "schedules"):
        yield from (f"{kind} {definition.name}" for definition in getattr(defs, kind))
    yield from (f"resource {name}" for name in defs.resources)


def names():
    return {
        "exports": exports(),
        "commands": sorted(set(commands(typer.main.get_command(app)))),
        "settings": [f"{name} = {field.default}" for name, field in Settings.model_fields.items()],
        "dagster": sorted(dagster_names()),
    }
