import json
from importlib.resources import files

import jsonschema
import msgspec
import pytest

from stream_knn import Model, Prediction

SCHEMA = json.loads(files("stream_knn").joinpath("schemas/prediction.schema.json").read_text())


def test_the_published_schema_is_that_of_the_struct():
    _, definitions = msgspec.json.schema_components([Prediction])
    assert {name: SCHEMA["$defs"][name] for name in definitions} == definitions


@pytest.mark.parametrize("adaptive", [False, True])
def test_predictions_and_error_replies_fit_it(adaptive):
    config = {"features": {"x": "number"}, "targets": {"y": "class", "z": "number"}}
    model = Model.from_config(config | {"model": {"adaptive": adaptive}})
    empty = model.predict_one({"x": 1}).to_dict()
    model.learn_many({"x": range(200), "y": ["a", "b"] * 100, "z": range(200)})
    for message in (empty, model.predict_one({"x": 1}).to_dict(), {"id": "q", "error": "x: bad"}):
        jsonschema.validate(message, SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(empty | {"support": "high"}, SCHEMA)
