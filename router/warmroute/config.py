"""Settings from their sources. A flag beats a WARMROUTE_* variable, which beats the TOML file."""

import difflib
import os
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from warmroute.errors import SetupError
from warmroute.settings import (
    AliasSettings,
    EngineSettings,
    ModelSettings,
    ServerSettings,
    Settings,
    TenantSettings,
    UpSettings,
    UpstreamSettings,
    WorkerSettings,
)

FORMAT_VERSION = 1
# One file can serve the router and its workers, so each accepts the keys of all.
_COMMON_SECTIONS: tuple[type[msgspec.Struct], ...] = (
    ServerSettings,
    ModelSettings,
    EngineSettings,
    WorkerSettings,
    UpSettings,
)

Section = TypeVar("Section", bound=msgspec.Struct)
Table = dict[str, Any]


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """All of the router's settings. `flags["config"]` names the TOML file, if there is one."""
    file = _read_file(flags.get("config"))
    if isinstance(file.get("workers"), list):
        raise SetupError("workers is how many `up` starts; a list of URLs goes under the key worker")
    overrides = _overrides(ModelSettings, flags)
    models = [_convert(ModelSettings, table, place) for place, table in _model_tables(file, overrides)]
    upstreams = [
        _convert(UpstreamSettings, table, place) for place, table in _tables(file, "models", upstream=True)
    ]
    tenants = [_convert(TenantSettings, table, place) for place, table in _tables(file, "tenants")]
    aliases = [_convert(AliasSettings, table, place) for place, table in _tables(file, "aliases")]
    _check_names([*models, *upstreams], aliases)
    _refuse_repeats("tenant", [tenant.name for tenant in tenants])
    server = _convert(ServerSettings, _pick(ServerSettings, file) | _overrides(ServerSettings, flags))
    return Settings(server=server, models=models, tenants=tenants, upstreams=upstreams, aliases=aliases)


def load_section(section: type[Section], flags: Mapping[str, Any], *others: type[msgspec.Struct]) -> Section:
    """One struct of settings. The file may also hold the router's keys, and those of `others`."""
    file = _read_file(flags.get("config"), section, *others)
    overrides = _overrides(section, flags)
    if (tables := [table for _, table in _tables(file, "models")]) and "model" in section.__struct_fields__:
        file |= _chosen_model(tables, overrides.pop("model", file.get("model")))
    return _convert(section, _pick(section, file) | overrides)


def variable_name(field_name: str) -> str:
    return f"WARMROUTE_{field_name.upper()}"


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def section_fields(section: type[msgspec.Struct]) -> tuple[inspect.Field, ...]:
    info = inspect.type_info(section)
    assert isinstance(info, inspect.StructType)
    return info.fields


def value_type(annotation: inspect.Type) -> inspect.Type:
    """A field's type without its description and without `None`."""
    if isinstance(annotation, inspect.Metadata):
        return value_type(annotation.type)
    if isinstance(annotation, inspect.UnionType):
        return value_type(next(each for each in annotation.types if not isinstance(each, inspect.NoneType)))
    return annotation


def _read_file(path: str | None, *sections: type[msgspec.Struct]) -> Table:
    if not path:
        return {}
    try:
        file = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise SetupError(f"{path} is not TOML in UTF-8: {error}") from None
    known = {"format_version", "models", "tenants", "aliases"}.union(
        *(section.__struct_fields__ for section in (*_COMMON_SECTIONS, *sections))
    )
    file = _checked_keys(file, known, f"{path}: ")
    if (version := file.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise SetupError(f"{path}: format_version is {version!r}, and this release reads {FORMAT_VERSION}")
    for name, section in (("models", ModelSettings), ("tenants", TenantSettings), ("aliases", AliasSettings)):
        tables = file.get(name, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise SetupError(f"{path}: write each entry of {name} as a [[{name}]] table")
        file[name] = [
            _checked_table(table, section, f"{path}: {name}[{position}]: ")
            for position, table in enumerate(tables)
        ]
    return file


def _checked_table(table: Table, section: type[msgspec.Struct], place: str) -> Table:
    if section is not ModelSettings:
        return _checked_keys(table, section.__struct_fields__, place)
    table = _checked_keys(table, {*section.__struct_fields__, *UpstreamSettings.__struct_fields__}, place)
    own = (UpstreamSettings if "upstream" in table else section).__struct_fields__
    if stray := next((name for name in table if name not in own), None):
        raise SetupError(f"{place}{stray} {'does not go with' if 'upstream' in table else 'needs'} upstream")
    return table


def _tables(file: Table, name: str, *, upstream: bool = False) -> list[tuple[str, Table]]:
    """Each [[name]] table, with its place for error messages. `upstream` picks those of upstreams."""
    tables = enumerate(file.get(name, []))
    return [
        (f"{name}[{position}].", table) for position, table in tables if ("upstream" in table) == upstream
    ]


def _checked_keys(table: Table, known: Collection[str], place: str) -> Table:
    """Refuses unknown keys. Dashes become underscores, since people copy keys from flags."""
    checked: Table = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in known:
            hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
            raise SetupError(f"{place}unknown key {key!r}{hint}")
        if name in checked:
            raise SetupError(f"{place}{name} is given twice")
        checked[name] = value
    return checked


def _model_tables(file: Table, overrides: Table) -> list[tuple[str, Table]]:
    """Each model's keys, with its place. Keys at the top of the file are defaults for [[models]]."""
    common = _pick(ModelSettings, file)
    tables = _tables(file, "models")
    if not tables:
        has_upstreams_only = file.get("models") and not {"model", "worker"} & {*common, *overrides}
        return [] if has_upstreams_only else [("", common | overrides)]
    for name in ("model", "worker", "served_model_name"):
        if len(tables) > 1 and (name in common or name in overrides):
            raise SetupError(f"with several [[models]] tables, {name} belongs in each table")
    return [(place, common | table | overrides) for place, table in tables]


def _chosen_model(tables: list[Table], name: str | None) -> Table:
    """The [[models]] table for a command that works on one model."""
    if name is None:
        if len(tables) > 1:
            raise SetupError("the file has several [[models]] tables; choose one with --model")
        return tables[0]
    for key in ("served_model_name", "model"):
        for table in tables:
            if table.get(key) == name:
                return table
    return {"model": name}


def _pick(section: type[msgspec.Struct], table: Table) -> Table:
    return {name: value for name, value in table.items() if name in section.__struct_fields__}


def _overrides(section: type[msgspec.Struct], flags: Mapping[str, Any]) -> Table:
    """The values that flags and variables give, which take the place of the file's."""
    values: Table = {}
    for field in section_fields(section):
        value = flags.get(field.name)
        source = flag_name(field.name)
        if value is None or value == ():
            source = variable_name(field.name)
            value = os.environ.get(source) or None  # Compose passes an unset variable as an empty one
        if value is not None:
            values[field.name] = _parse(value, field, source) if isinstance(value, str) else value
    return values


def _parse(text: str, field: inspect.Field, source: str) -> Any:
    kind = value_type(field.type)
    is_object = isinstance(kind, inspect.DictType | inspect.StructType)
    if is_object or (isinstance(kind, inspect.ListType) and text.startswith("[")):
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError as error:
            raise SetupError(f"{source}: {error}") from None
    if isinstance(kind, inspect.ListType):
        # Commas and spaces separate items, except that a kv_events value has a comma of its own.
        return re.findall(r"\S+" if field.name == "kv_events" else r"[^\s,]+", text)
    if isinstance(kind, inspect.BoolType):
        return {"yes": True, "on": True, "no": False, "off": False}.get(text.lower(), text)
    return text


def _convert(section: type[Section], table: Table, place: str = "") -> Section:
    table = dict(table)
    for field in section_fields(section):
        if field.required and field.name not in table:
            ways = "" if place else f": give {flag_name(field.name)}, {variable_name(field.name)} or --config"
            raise SetupError(f"{place}{field.name} is missing{ways}")
        if isinstance(table.get(field.name), str) and isinstance(value_type(field.type), inspect.ListType):
            table[field.name] = [table[field.name]]
    try:
        return msgspec.convert(table, section, strict=False)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise SetupError(f"setting {place}{key.rstrip('`')}: {problem}") from None


def _check_names(models: list[ModelSettings | UpstreamSettings], aliases: list[AliasSettings]) -> None:
    served = [model.served_name for model in models]
    _refuse_repeats("model", [*served, *(alias.name for alias in aliases)])
    references = [(f"fallback of {model.served_name}", model.fallback) for model in models]
    references += [(f"weights of {alias.name}", list(alias.weights)) for alias in aliases]
    for place, names in references:
        if unknown := next((name for name in names if name not in served), None):
            raise SetupError(f"{place}: no model is served as {unknown!r}; there are {', '.join(served)}")
    for alias in aliases:
        if not any(alias.weights.values()):
            raise SetupError(f"weights of {alias.name}: all are 0")


def _refuse_repeats(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise SetupError(f"two {kind}s have the name {name!r}")
