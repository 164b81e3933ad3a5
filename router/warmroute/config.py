"""Settings from their sources. A flag beats a WARMROUTE_* variable, which beats the TOML file."""

import difflib
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from warmroute.errors import SetupError
from warmroute.settings import (
    TENANT_NAME_RULE,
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

_SECRET_NAME = re.compile(r".*_key|.*keys|.*_headers|redis|database")
_OTHER_TOOLS_REFERENCE = re.compile(r"os\.environ/|\$\{\w+[^}]*\}|\A\$[A-Z][A-Z0-9_]*\Z")

Section = TypeVar("Section", bound=msgspec.Struct)
Table = dict[str, Any]
LearnModel = Callable[[ModelSettings], ModelSettings]


def load_settings(flags: Mapping[str, Any], learn_model: LearnModel | None = None) -> Settings:
    """All of the router's settings. `flags["config"]` names the TOML file, if there is one.

    `learn_model` completes the settings of workers whose `model` is not given.
    """
    file = _read_file(flags.get("config"))
    if isinstance(file.get("workers"), list):
        raise SetupError("workers is how many `up` starts; a list of URLs goes under the key worker")
    overrides = _overrides(ModelSettings, flags)
    models = [
        _convert(ModelSettings, ({"model": ""} if learn_model and table.get("worker") else {}) | table, place)
        for place, table in _model_tables(file, overrides)
    ]
    upstreams = [
        _convert(UpstreamSettings, table, place) for place, table in _tables(file, "models", upstream=True)
    ]
    tenants = [_convert(TenantSettings, table, place) for place, table in _tables(file, "tenants")]
    aliases = [_convert(AliasSettings, table, place) for place, table in _tables(file, "aliases")]
    _refuse_repeats("tenant", [tenant.name for tenant in tenants])
    server = _convert(ServerSettings, _pick(ServerSettings, file) | _overrides(ServerSettings, flags))
    if learn_model:  # after the other checks, since it may wait
        models = [model if model.model else learn_model(model) for model in models]
    _check_names([*models, *upstreams], aliases)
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
        if field.name in table:
            table[field.name] = _with_secrets(table[field.name], field.type, field.name, place)
        if isinstance(table.get(field.name), str) and isinstance(value_type(field.type), inspect.ListType):
            table[field.name] = [table[field.name]]
    try:
        return msgspec.convert(table, section, strict=False)
    except msgspec.ValidationError as error:
        key, problem = explain(error, section)
        raise SetupError(f"setting {place}{key}: {problem}") from None


def explain(error: msgspec.ValidationError, section: type[msgspec.Struct]) -> tuple[str, str]:
    """The key that is at fault, and what is wrong with it."""
    problem, _, key = str(error).removesuffix("`").partition(" - at `$.")
    kind = next((value_type(each.type) for each in section_fields(section) if each.name == key), None)
    if isinstance(kind, inspect.LiteralType):
        return key, f"it must be one of {', '.join(map(str, kind.values))}"
    if section is TenantSettings and key == "name":
        return key, f"a tenant's name is {TENANT_NAME_RULE}"
    return key, problem if key else str(error)


def _with_secrets(value: Any, annotation: inspect.Type, name: str, place: str) -> Any:
    """Reads each {env = NAME} or {file = PATH} that stands for a text, or for a list of words."""
    kind = value_type(annotation)
    if isinstance(value, str) and _SECRET_NAME.fullmatch(name) and _OTHER_TOOLS_REFERENCE.search(value):
        spelling = '{env = "NAME"} or {file = "PATH"}'
        raise SetupError(f"setting {place}{name}: to keep a secret out of the file, write {spelling}")
    if isinstance(value, list) and isinstance(kind, inspect.ListType):
        return [_with_secrets(each, kind.item_type, name, place) for each in value]
    if isinstance(value, dict) and isinstance(kind, inspect.DictType):
        return {key: _with_secrets(each, kind.value_type, name, place) for key, each in value.items()}
    if isinstance(value, dict) and isinstance(kind, inspect.StrType | inspect.ListType):
        if name == "tls_key" and value.keys() == {"file"}:  # this setting is a path already
            return value["file"]
        text = _read_secret(value, f"setting {place}{name}")
        return text.split() if isinstance(kind, inspect.ListType) else text
    return value


def _read_secret(reference: Table, setting: str) -> str:
    match reference:
        case {"env": str(source)} if len(reference) == 1:
            text = os.environ.get(source, "")
        case {"file": str(source)} if len(reference) == 1:
            try:
                raw = Path(source).expanduser().read_bytes()
                text = raw.decode(json.detect_encoding(raw))
            except (OSError, ValueError) as error:
                cause = error.strerror if isinstance(error, OSError) else "it is not text"
                raise SetupError(f"{setting}: cannot read {source}: {cause}") from None
        case _:
            raise SetupError(f'{setting}: a table here must be {{env = "NAME"}} or {{file = "PATH"}}')
    if not text.strip():
        raise SetupError(f"{setting}: {source} is {'not set, or ' * ('env' in reference)}empty")
    return text.strip()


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
