"""Carries saved state over to a changed config, or says which key stands in the way."""

from typing import Any

import msgspec

from stream_knn.config import Config
from stream_knn.engine.survival.spells import spell_encoding
from stream_knn.errors import ConfigError
from stream_knn.features.encoding import FeatureEncoding

# Keys that leave the meaning of a stored value as it was.
_NEUTRAL = {"weight", "invalid", "threshold", "costs", "positive", "balance", "coverage", "promise"}
# Model settings that are read afresh for every answer.
_READ_AFRESH = {"neighbors", "false_alarm_rate", "recall", "max_keys", "weights"}


def carry_over(saved: Config, config: Config, state: dict[str, Any]) -> dict[str, Any]:
    """`state` as `config` needs it.

    Where anything but the samples themselves has stopped holding, each learner is left with only
    its window and counts, to learn from again, and each survival model with its spells.
    """
    _check(saved, config, state)
    if _learning(saved) == _learning(config) and saved.has_stages == config.has_stages:
        return state
    new = FeatureEncoding(config)
    targets = [list(saved.targets).index(name) for name in config.targets]

    def convert(columns: dict[str, Any], old: FeatureEncoding) -> dict[str, Any]:
        columns = dict(columns)
        if "scalars" in columns and (columns["scalars"].shape[1] or columns["vectors"].shape[1]):
            columns["scalars"], columns["vectors"] = new.adopt(
                old, columns["scalars"], columns["vectors"]
            )
        for name in ("labels", "starts", "first_answers"):
            if name in columns and columns[name].shape[1]:
                columns[name] = columns[name].take(targets, axis=1)
        if "items" in columns:
            items = columns["items"] = columns["items"].copy()
            items["missed"] = sum(
                (items["missed"] >> was & 1) << at for at, was in enumerate(targets)
            )
        return columns

    def samples_of(learner: dict[str, Any]) -> dict[str, Any]:
        classes = {"names": [learner["classes"]["names"][at] for at in targets]}
        window = convert(learner["window"], of_items)
        return {"window": window, "status": learner["status"], "classes": classes}

    def spells_of(model: dict[str, Any]) -> dict[str, Any]:
        window = convert(model["window"], of_spells if "fitted" in model else of_items)
        return {"window": window, "status": model["status"], "stats": model["stats"][targets]}

    of_items, of_spells, state = FeatureEncoding(saved), spell_encoding(saved), dict(state)
    if _learning(saved) != _learning(config):
        state["learners"] = {number: samples_of(each) for number, each in state["learners"].items()}
    if join := state["join"]:
        tables = join.keys() & {"queries", "notes", "updates", "attached"}
        state["join"] = join | {name: convert(join[name], of_items) for name in tables}
    if models := state["survival"]:
        state["survival"] = {number: spells_of(each) for number, each in models.items()}
    return state


def _learning(config: Config) -> object:
    """All that what a learner has learned depends on."""
    return (
        [(name, feature.weight) for name, feature in config.features.items()],
        list(config.targets),
        config.window,
        _without(config.model, _READ_AFRESH),
    )


def _without(section: msgspec.Struct, keys: set[str]) -> dict[str, Any]:
    fields = msgspec.structs.fields(section)
    return {
        each.encode_name: getattr(section, each.name) for each in fields if each.name not in keys
    }


def _check(saved: Config, config: Config, state: dict[str, Any]) -> None:
    for section in ("features", "targets"):
        before = getattr(saved, section)
        for name, column in getattr(config, section).items():
            if name not in before:
                raise _refusal(f"{section}.{name} is new, and the saved samples lack it")
            old = _without(before[name], _NEUTRAL)
            for key, value in _without(column, _NEUTRAL).items():
                if value != old[key]:
                    raise _refusal(f"{section}.{name}.{key} was {old[key]!r} and is now {value!r}")
    if saved.fields.key != config.fields.key:
        raise _refusal(f"fields.key was {saved.fields.key!r} and is now {config.fields.key!r}")
    metrics = saved.model.metric, config.model.metric
    weights = [{name: f.weight for name, f in each.features.items()} for each in (saved, config)]
    if "cosine" in metrics and (metrics[0] != metrics[1] or weights[0] != weights[1]):
        key = "model.metric" if metrics[0] != metrics[1] else "features"
        raise _refusal(f"{key} changed, and under cosine only a sample's direction is stored")
    if state["join"] and state["join"]["ids"] and not config.joins:
        waiting = len(state["join"]["ids"])
        raise _refusal(f"kafka.topics.outcomes is gone, and {waiting} saved queries wait for it")


def _refusal(cause: str) -> ConfigError:
    return ConfigError(f"{cause}: undo the change, or start without the saved state")
