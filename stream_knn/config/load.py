"""Reads a config, and words what is wrong with one: the key, the value and the remedy."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from stream_knn.config.base import Span
from stream_knn.config.settings import Config
from stream_knn.errors import ConfigError


def load_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> Config:
    """Read a TOML file, or a dict of the same shape."""
    if isinstance(source, Mapping):
        return _convert(dict(source))
    path = Path(source)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return _convert({"name": re.sub(r"[^\w.-]", "-", path.stem, flags=re.ASCII), **table})
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _convert(table: dict[str, Any]) -> Config:
    for section in ("features", "targets"):
        if isinstance(columns := table.get(section), Mapping):
            table[section] = {
                name: {"kind": column} if isinstance(column, str) else column
                for name, column in columns.items()
            }
    config: Config = _read(table, inspect.type_info(Config), Config, "")
    # The name becomes part of topic names and of a path.
    if not re.fullmatch(r"\w[\w.-]{0,199}", config.name, flags=re.ASCII):
        raise ConfigError(f"name = {config.name!r}: use only letters, digits, '.', '_' and '-'")
    return config


def _read(value: Any, info: inspect.Type, annotation: Any, key: str) -> Any:
    """Convert `value`, innermost tables first, so that an error knows its full key."""
    choices = info.types if isinstance(info, inspect.UnionType) else (info,)
    for choice in choices:
        if isinstance(choice, inspect.LiteralType) and value not in (*choice.values, None):
            raise ConfigError(f"{key} = {value!r}: {_suggest(value, map(str, choice.values))}")
        if isinstance(value, Mapping):
            _read_entries(value, choice, f"{key}." if key else "")
    try:
        return msgspec.convert(value, annotation, dec_hook=lambda _, text: Span.parse(text))
    except msgspec.ValidationError as error:
        cause = str(error).replace("Object missing required field", "add the required key")
        cause = cause.replace("`object`", "a table").replace("`$.", "`")
        hidden = isinstance(value, Mapping) or re.search("password|secret|token", key)
        place = key if hidden else f"{key} = {value!r}"
        raise ConfigError(f"{place}: {cause}" if place else cause) from None


def _read_entries(table: Mapping[str, Any], info: inspect.Type, prefix: str) -> None:
    if isinstance(info, inspect.StructType):
        annotations = {field.encode_name: field.type for field in msgspec.structs.fields(info.cls)}
        infos = {field.encode_name: field.type for field in info.fields}
        for name, entry in table.items():
            if name not in infos:
                raise ConfigError(f"unknown key {prefix}{name}: {_suggest(name, infos)}")
            _read(entry, infos[name], annotations[name], prefix + name)
    elif isinstance(info, inspect.DictType) and isinstance(info.value_type, inspect.StructType):
        for name, entry in table.items():
            _read(entry, info.value_type, info.value_type.cls, f"{prefix}{name}")


def _suggest(given: object, known: Iterable[str]) -> str:
    known = list(known)
    nearest = difflib.get_close_matches(str(given).lower(), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"use one of {', '.join(known)}"
