"""Writes a commented config for a file: what `init` prints."""

import json
import re
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.errors import UserError
from stream_knn.infer_config.fields import ID_NAME, pick_fields
from stream_knn.infer_config.leaks import leak
from stream_knn.infer_config.profile import Profile, profile_file
from stream_knn.records.paths import fold
from stream_knn.records.times import DAY

# Whole numbers with more values than this are a quantity, not classes.
_MOST_NUMERIC_CLASSES: Final = 20
_MOST_CLASSES: Final = 256
# With more values than this, or one for every other row, neighbors would rarely share one.
_MOST_CATEGORIES: Final = 1000
_SENTENCE_WORDS: Final = 4
_CODE_NAME: Final = re.compile(r"\b(id|code|zip|zipcode|postcode|prefix|type)$")
_INDEX_NAME: Final = re.compile(r"column1|unnamed 0|index( level 0)?|idx|row|rownames|")
_CYCLES: Final = {"hour": 24, "hour of day": 24, "weekday": 7, "day of week": 7, "month": 12}
_LATITUDE: Final = re.compile(r"\b(lat|latitude)\b")
_LONGITUDE: Final = re.compile(r"\b(lon|lng|long|longitude)\b")
# `label_time` and `due_time` must explain this share of a target for it to be a deadline.
_AGREEMENT: Final = 0.995


class ConfigLine(NamedTuple):
    """One line of the config."""

    name: str
    setting: Any
    """A value or a table, or None for a line that is only a remark."""
    remark: str = ""
    active: bool = True
    """An inactive line is commented out."""


def propose(path: Path, target_names: list[str]) -> str:
    columns, names, day_first = profile_file(path, target_names)
    targets = [columns.pop(name) for name in dict.fromkeys(names)]
    fields = pick_fields(list(columns.values()))
    for column in fields.values():
        del columns[column.name]
    answers = [_target(target, fields) for target in targets]
    features = _features(columns, fields, list(zip(targets, answers, strict=True)))
    if not any(entry.active for entry in features):
        causes = "".join(f"\n  {entry.name}: {entry.remark}" for entry in features)
        raise UserError(f"{path}: no column can serve as a feature{causes}")
    sections = [
        _comment(f"Proposed for {path.name}. Check it, then run: stream-knn replay CONFIG FILE"),
        _section("features", "Keep only what is known when a prediction is needed.", features),
        _section("targets", "What to predict.", answers),
        _section("fields", "Which columns hold ids and times.", _fields(fields, day_first)),
    ]
    return "\n\n".join(sections) + "\n"


def _target(target: Profile, fields: dict[str, Profile]) -> ConfigLine:
    name, remark = target.name, f"{target.distinct:,} classes"
    setting: dict[str, Any] = {"kind": "class"}
    if not target.distinct or target.content in ("vector", "other"):
        raise UserError(f"{name}: has no numbers or classes to predict")
    if target.content == "time":
        if "time" not in fields:
            raise UserError(f"{name}: holds times, and no earlier time was found to count from")
        fields["label_time"] = target
        setting, remark = _duration(fields["time"], target), "days until that time"
    elif deadline := _deadline(target, fields):
        setting = deadline
        remark = "it equals label_time > due_time; overdue items are learned at once"
    elif target.content == "number" and _is_amount(target):
        setting, remark = {"kind": "number"}, _range(target)
    elif target.distinct > _MOST_CLASSES:
        raise UserError(f"{name}: has {target.distinct:,} different values, too many for classes")
    elif target.content == "number" and target.distinct > 2:
        remark += '; if they are amounts, use "number"'
    times = [fields[key] for key in ("label_time", "due_time") if key in fields]
    return _lenient(ConfigLine(name, setting, remark), target, *times)


def _is_amount(target: Profile) -> bool:
    most = min(_MOST_NUMERIC_CLASSES, max(len(target.known) / 2, 2))
    return not target.whole or target.distinct > most


def _deadline(target: Profile, fields: dict[str, Profile]) -> dict[str, Any] | None:
    if "label_time" not in fields or "due_time" not in fields or set(target.known) != {0, 1}:
        return None
    past_due = fields["label_time"].values - fields["due_time"].values
    known = ~np.isnan(past_due + target.values)
    for grace, setting in ((0, {}), (DAY, {"grace": "1d"})):
        if known.any() and np.mean((past_due[known] > grace) == target.values[known]) >= _AGREEMENT:
            return {"kind": "deadline", **setting}
    return None


def _features(
    columns: dict[str, Profile],
    fields: dict[str, Profile],
    targets: list[tuple[Profile, ConfigLine]],
) -> list[ConfigLine]:
    start, end = fields.get("time"), fields.get("label_time")
    waits = end.values - start.values if start and end else None
    entries = {name: _feature(column) for name, column in columns.items()}
    leaks = {}
    for name, column in columns.items():
        for target, answer in targets if entries[name].active else ():
            is_class = answer.setting["kind"] in ("class", "deadline")
            if cause := leak(column, target, is_class, waits):
                leaks[name] = f"may leak: {cause}"
    others = any(entry.active and name not in leaks for name, entry in entries.items())
    for name, cause in leaks.items():
        entries[name] = entries[name]._replace(remark=cause, active=not others)
    _pair_locations(columns, entries)
    for name, column in columns.items():
        # Unless it is a feature, a column with such a name would be read as that time.
        if fold(name) in ("time", "label_time") and fold(name) not in fields:
            remark = "read as a feature, since it does not hold usable times"
            setting = {"kind": "number" if column.content == "number" else "category"}
            entries[name] = _lenient(ConfigLine(name, setting, remark), column)
    derived = _time_features(fields, any(entry.active for entry in entries.values()))
    return [*entries.values(), *(entry for entry in derived if entry.name not in entries)]


def _feature(column: Profile) -> ConfigLine:
    if cause := _unsuitable(column):
        return ConfigLine(column.name, None, cause, active=False)
    setting: dict[str, Any] = {"kind": "number"}
    remark = _range(column)
    if column.content == "vector":
        setting, remark = {"kind": "vector", "size": column.size}, ""
    elif column.content == "text" or (column.whole and _CODE_NAME.search(column.words)):
        setting, remark = {"kind": "category"}, f"{column.distinct:,} values"
    elif (period := _CYCLES.get(column.words)) and np.ptp(column.known) <= period:
        setting = {"kind": "cyclic", "period": period}
    return _lenient(ConfigLine(column.name, setting, remark), column)


def _unsuitable(column: Profile) -> str | None:
    if column.content == "other":
        return "not numbers, short text or vectors"
    if column.distinct < 2 and column.content != "vector":
        return "always the same" if column.distinct else "empty"
    if column.content == "time":
        return "a time; if it is known in advance, a duration feature can use it"
    scattered = column.distinct > min(_MOST_CATEGORIES, max(len(column.known) / 2, 2))
    if column.content == "text" and scattered:
        free = column.size >= _SENTENCE_WORDS
        return "free text; an embedding of it could be a vector" if free else "looks like an id"
    if column.whole:
        counts = column.unique and len(np.unique(np.diff(column.known))) == 1
        if (column.unique and _INDEX_NAME.fullmatch(column.words)) or (counts and scattered):
            return "looks like a row number"
        if scattered and (ID_NAME.search(column.words) or _CODE_NAME.search(column.words)):
            return "looks like an id"
    return None


def _pair_locations(columns: dict[str, Profile], entries: dict[str, ConfigLine]) -> None:
    def stems(pattern: re.Pattern[str], bound: float) -> dict[str, Profile]:
        return {
            "_".join(pattern.sub("", column.words).split()): column
            for name, column in columns.items()
            if pattern.search(column.words) and entries[name].active and column.content == "number"
            if np.abs(column.known).max() <= bound
        }

    latitudes, longitudes = stems(_LATITUDE, 90), stems(_LONGITUDE, 360)
    for stem, lat in latitudes.items():
        name = f"{stem}_location".lstrip("_")
        if (lon := longitudes.get(stem)) and name not in entries:
            setting = {"kind": "location", "lat": lat.name, "lon": lon.name}
            entries[lat.name] = _lenient(ConfigLine(name, setting), lat, lon)
            del entries[lon.name]


def _time_features(fields: dict[str, Profile], others: bool) -> list[ConfigLine]:
    if (start := fields.get("time")) is None:
        return []
    remark = "optional; set your zone"
    entries = [
        ConfigLine(f"{kind}_of_time", {"kind": kind, "zone": "UTC"}, remark, active=not others)
        for kind in ("hour", "weekday")
    ]
    if due := fields.get("due_time"):
        entries.insert(0, _lenient(ConfigLine("days_allowed", _duration(start, due)), due))
    return entries


def _fields(fields: dict[str, Profile], day_first: bool | None) -> list[ConfigLine]:
    meanings = {
        "id": ("names an item", "none found, so rows are numbered"),
        "time": ("when an item is to be scored", "none found, so rows are taken in file order"),
        "label_time": (
            "when its outcome became known",
            "none found; instant labels flatter a backtest",
        ),
        "due_time": ("when its outcome is due", ""),
    }
    entries = [
        ConfigLine(key, fields[key].name, found)
        if key in fields
        else ConfigLine(key, None, absent, False)
        for key, (found, absent) in meanings.items()
        if key in fields or absent
    ]
    if day_first is not None:
        pattern = "%d/%m/%Y" if day_first else "%m/%d/%Y"
        entries.append(
            ConfigLine("time_formats", [pattern], "the order that the file's dates show")
        )
    return entries


def _duration(start: Profile, end: Profile) -> dict[str, Any]:
    return {"kind": "duration", "from": start.name, "to": end.name, "unit": "d"}


def _range(column: Profile) -> str:
    return f"{column.known.min():.6g} to {column.known.max():.6g}"


def _lenient(entry: ConfigLine, *columns: Profile) -> ConfigLine:
    words = dict.fromkeys(word[:20] for column in columns for word in column.placeholders)
    if not words:
        return entry
    remark = "; ".join(filter(None, [entry.remark, f"has {', '.join(map(_toml, words))}"]))
    return entry._replace(setting=entry.setting | {"invalid": "missing"}, remark=remark)


def _section(name: str, remark: str, entries: list[ConfigLine]) -> str:
    lines = [_comment(remark), f"[{name}]"]
    for entry in sorted(entries, key=lambda entry: (not entry.active, entry.setting is None)):
        key = entry.name if re.fullmatch(r"[A-Za-z0-9_-]+", entry.name) else _toml(entry.name)
        if entry.setting is None:
            lines.append(_comment(f"{key}: {entry.remark}"))
        else:
            line = f"{'' if entry.active else '# '}{key} = {_toml(entry.setting)}"
            lines.append(f"{line:<38}  {_comment(entry.remark)}" if entry.remark else line)
    return "\n".join(lines)


def _comment(text: str) -> str:
    return "# " + "".join(each if each.isprintable() else " " for each in text)


def _toml(value: Any) -> str:
    if not isinstance(value, dict):
        text = json.dumps(value, ensure_ascii=False)
        return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)
    if len(value) == 1:
        return _toml(value["kind"])
    return f"{{ {', '.join(f'{key} = {_toml(each)}' for key, each in value.items())} }}"
