"""Chooses the samples worth keeping, by Wilson's editing and then Hart's condensing.

Editing drops those that their neighbors contradict. Condensing then drops those that the samples
kept so far already predict. Both go by the first target, and use the engine's own distance.
"""

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.truth import Truth
from stream_knn.batch import DRY_QUERY, SAMPLE, Batch
from stream_knn.config import Config, load_config
from stream_knn.engine import Engine
from stream_knn.prediction import TOO_FEW, Predictions

# The neighbors that judge a sample: enough to outvote a few wrong labels among them.
_EDITING_K = 9
# A class is contradicted when another gets over this many times its vote.
_OUTVOTED = 1.5
# A number is contradicted when it is this many median errors from its neighbors' mean.
_OUTLYING = 6.0
# A sample adds nothing when its class gets this share of the vote without it.
_SURE = 0.9
# Each step of condensing weighs this share more samples, against those kept before the step.
_STEP_SHARE = 0.02
# The adaptive model learns its weights and its support from the samples, which those near a class
# boundary alone would mislead. So one in this many of all the others stays too.
_SPARED = 7
_ASKED_AT_ONCE = 65_536


def select(config: Config, samples: Batch) -> Array:
    """The positions to keep, ascending. A sample without the first target's label is kept."""
    name, target = next(iter(config.targets.items()))
    plain = _timeless(samples)
    if config.model.adaptive:
        config = _with_learned_weights(config, plain)
    whole = Engine(_textbook(config, len(samples), _EDITING_K))
    whole.process(plain)
    # A sample is never its own neighbor, so this judges each by the others.
    starts = range(0, len(plain), _ASKED_AT_ONCE)
    asked = (_asked(plain.take(slice(at, at + _ASKED_AT_ONCE))) for at in starts)
    truths = _truths(config, samples)
    judged = [
        _judge(whole.process(part), name, truths[at : at + len(part)])
        for at, part in zip(starts, asked, strict=True)
    ]
    doubt = np.concatenate([np.empty(0), *judged])
    usual = 0.0 if target.is_class or np.isnan(doubt).all() else float(np.nanmedian(doubt))
    edited = doubt <= (_OUTVOTED if target.is_class else _OUTLYING * usual)
    tolerance = (1 - _SURE) / _SURE if target.is_class else 2 * usual

    kept = [np.flatnonzero(np.isnan(doubt))]
    order = np.random.default_rng(0).permutation(np.flatnonzero(edited))
    if config.model.adaptive:
        kept.append(order[::_SPARED])
    k = _EDITING_K if config.model.adaptive else config.model.listed
    store, at = Engine(_textbook(config, len(samples), k)), 0
    while at < len(order):
        rows = order[at : at + 1 + min(int(_STEP_SHARE * at), _ASKED_AT_ONCE)]
        answers = store.process(_asked(plain.take(rows)))
        too_few = answers.flags[:, TOO_FEW].astype(bool)
        needed = too_few | ~(_judge(answers, name, truths[rows]) <= tolerance)
        kept.append(rows[needed])
        store.process(plain.take(kept[-1]))
        at += len(rows)
    return np.unique(np.concatenate(kept))


def _with_learned_weights(config: Config, samples: Batch) -> Config:
    engine = Engine(config)
    engine.process(samples.take(slice(-config.window.size, None)))
    table = config.to_dict()
    key = None if samples.keys is None or not len(samples) else samples.keys[-1]
    for name, weight in engine.feature_weights(key).items():
        table["features"][name]["weight"] = weight
    return load_config(table)


def _textbook(config: Config, size: int, k: int) -> Config:
    """A model that holds every sample, and has no notion of time."""
    model = {"adaptive": False, "k": k, "weights": None, "neighbors": None, "projection": False}
    table = config.to_dict() | {"window": {"size": max(size, 1)}, "when": {}, "kafka": {}}
    table |= {"milestones": {}, "watch": None}
    table["model"] |= model
    return load_config(table)


def _timeless(samples: Batch) -> Batch:
    """The samples with their positions for ids, so that none replaces or outlasts another."""
    plain = samples.take(np.arange(len(samples)))
    plain.roles[:], plain.time[:], plain.label_time[:] = SAMPLE, np.nan, np.nan
    plain.ids[:] = list(map(str, range(len(plain))))
    return plain


def _asked(samples: Batch) -> Batch:
    asked = samples.take(slice(None))
    asked.roles = np.full(len(samples), DRY_QUERY, np.uint8)
    return asked


def _truths(config: Config, samples: Batch) -> Array:
    """The first target's labels: text or None for a class, else numbers."""
    target = next(iter(config.targets.values()))
    if target.kind == "class":
        return samples.labels[0]
    labels = Truth(config).of(samples)[:, 0]
    if target.is_class:
        return np.array(["0", "1", None], object).take(np.fmin(labels, 2).astype(int))
    return labels


def _judge(answers: Predictions, name: str, truths: Array) -> Array:
    """How far each label is from the vote; NaN if either is absent.

    For a number it is the error. For a class it is the best other class's vote over its own.
    """
    columns, doubt = answers.targets[name], np.full(len(truths), np.nan)
    truths = truths[answers.rows]
    if columns.classes is None:
        doubt[answers.rows] = np.abs(columns.value - truths)
        return doubt
    classes = list({name: 0 for each in columns.classes for name in each.slots if name})
    is_own, shares = truths[:, None] == np.array(classes, object), columns.among(classes)[1]
    own, other = (shares * is_own).sum(axis=1), (shares * ~is_own).max(axis=1, initial=0)
    known = np.not_equal(truths, np.array(None)) & ~np.isnan(columns.value)
    doubt[answers.rows[known]] = other[known] / np.maximum(own[known], 1e-9)
    return doubt
