"""Command-line flags, derived from the structs that declare the settings."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
import msgspec
from msgspec import inspect

from warmroute import config
from warmroute.config import Section, flag_name, section_fields, value_type

Command = TypeVar("Command", bound=Callable[..., Any])


class _SettingOption(click.Option):
    """A flag that remembers its struct, so that a command accepts its own keys in the TOML file."""

    def __init__(self, *arguments: Any, section: type[msgspec.Struct], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.section = section

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        return (f"--[no-]{self.opts[0][2:]}", record[1]) if record and self.secondary_opts else record


def settings_options(*sections: type[msgspec.Struct]) -> Callable[[Command], Command]:
    """Give a command `--config` and one flag for each field. A flag that is not given is None."""
    fields = {field.name: (section, field) for section in sections for field in section_fields(section)}

    def decorate(command: Command) -> Command:
        for section, field in reversed(fields.values()):
            command = _option(section, field)(command)
        return click.option(
            "--config",
            envvar="WARMROUTE_CONFIG",
            metavar="FILE",
            help="A TOML file with any of these settings.",
        )(command)

    return decorate


def load_section(section: type[Section], flags: dict[str, Any]) -> Section:
    """One of the running command's structs, from its flags, the environment and the TOML file."""
    context = click.get_current_context(silent=True)
    parameters = context.command.params if context else []
    others = {parameter.section for parameter in parameters if isinstance(parameter, _SettingOption)}
    return config.load_section(section, flags, *others)


def to_flags(values: msgspec.Struct, section: type[msgspec.Struct]) -> list[str]:
    """The arguments that give another command these values for the fields of `section`."""
    arguments: list[str] = []
    for field in section_fields(section):
        value, flag = getattr(values, field.name), flag_name(field.name)
        if value == _default(field):
            continue
        if isinstance(value, bool):
            arguments.append(flag if value else f"--no-{flag[2:]}")
        elif isinstance(value, list):
            arguments += [f"{flag}={item}" for item in value]
        else:
            is_object = isinstance(value, dict | msgspec.Struct)
            arguments.append(f"{flag}={msgspec.json.encode(value).decode() if is_object else value}")
    return arguments


def _option(section: type[msgspec.Struct], field: inspect.Field) -> Callable[[Command], Command]:
    flag, kind, default = flag_name(field.name), value_type(field.type), _default(field)
    text = (getattr(field.type, "extra_json_schema", None) or {}).get("description", "")
    options: dict[str, Any] = {}
    if isinstance(kind, inspect.BoolType):
        flag, options["default"] = f"{flag}/--no-{flag[2:]}", None
    elif isinstance(kind, inspect.ListType):
        options["multiple"] = True
        text += " May be repeated."
    elif isinstance(kind, inspect.LiteralType):
        options["type"] = click.Choice(kind.values)
    elif isinstance(kind, inspect.IntType | inspect.FloatType):
        options |= {"type": int if isinstance(kind, inspect.IntType) else float, "metavar": "N"}
    if default and default is not msgspec.NODEFAULT:
        text += f" [default: {default}]"
    return click.option(flag, field.name, cls=_SettingOption, section=section, help=text, **options)


def _default(field: inspect.Field) -> Any:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
