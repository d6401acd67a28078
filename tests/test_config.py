"""A wrong config names the key, the value and the remedy."""

import pytest

from stream_knn.config import load_config
from stream_knn.errors import ConfigError

BASE = {"features": {"x": "number"}, "targets": {"y": "class"}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"windw": {}}, "unknown key windw: did you mean 'window'?"),
        ({"kafka": {"topics": {"outcome": "o"}}}, "kafka.topics.outcome: did you mean 'outcomes'?"),
        ({"window": {"size": 0}}, "window.size = 0: Expected `int` >= 1"),
        ({"window": {"max_age": 30}}, 'window.max_age = 30: write a length of time as "45m"'),
        ({"features": {"x": "numbr"}}, "features.x.kind = 'numbr': did you mean 'number'?"),
        ({"features": {"x": "vector"}}, 'features.x: kind = "vector" needs `size`'),
        ({"features": {"x": {"kind": "number", "period": 7}}}, "`period` does not apply"),
        ({"features": {"x": {"kind": "hour", "zone": "Mars"}}}, 'zone = "Mars" is unknown'),
        (
            {"features": {"x": {"kind": "number", "weight": float("inf")}}},
            "features.x.weight = inf",
        ),
        ({"features": {"y": "number"}}, "features.y reads the same field as targets.y"),
        ({"targets": {"y": {"kind": "class", "threshold": 0.2, "balance": True}}}, "keep one"),
        ({"model": {"k": 3}}, "remove them, or set adaptive = false"),
        ({"model": {"metric": "minkowski"}}, "and `p` go together"),
        ({"model": {"metric": "cosine"}, "features": {"x": "category"}}, "or only numbers"),
        ({"watch": {"every": "0s"}}, "`every` must be longer than zero"),
        ({"watch": {}}, '[watch] needs a target of kind = "deadline"'),
        ({"milestones": {"a": "at", "b": "at"}}, "milestones.a and .b both read 'at'"),
        ({"milestones": {"sent": "x"}}, "features.x reads the same field as milestones.sent"),
        ({"name": "../elsewhere"}, "name = '../elsewhere': use only letters"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(ConfigError) as caught:
        load_config(BASE | change)
    assert message in str(caught.value)


def test_a_file_names_the_model_and_its_topics(tmp_path):
    path = tmp_path / "my orders.toml"
    path.write_text(
        '\ufeff[features]\r\nx = "number"\r\n[targets]\r\ny = "class"\r\n', encoding="utf-8"
    )
    assert load_config(path).kafka.topics.dead_letters == "my-orders.dead-letters"


@pytest.mark.parametrize(("text", "message"), [(None, "No such file"), ("[features\n", "line 1")])
def test_an_unreadable_file_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "model.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"model.toml.*{message}"):
        load_config(tmp_path / "model.toml")
