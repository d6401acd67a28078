"""River's and MOA's learners, run test-then-train on the same streams."""

import time

import numpy as np
from pyarrow import csv
from river import forest, linear_model, neighbors, preprocessing, stats

from benchmarks.common import stream_config, stream_file


def river_exact(k=5, kind=neighbors.KNNClassifier):
    return kind(k, neighbors.LazySearch(window_size=1000))


def standardized(model):
    return preprocessing.StandardScaler() | model


def run_river(model, points, labels):
    """The error rate, and CPU seconds a row. The rows are made into dicts beforehand."""
    rows, wrong = [dict(enumerate(row)) for row in points.tolist()], 0
    start = time.process_time()
    for row, label in zip(rows, labels.tolist(), strict=True):
        wrong += model.predict_one(row) != label
        model.learn_one(row, label)
    return wrong / len(rows), (time.process_time() - start) / len(rows)


def run_moa(name, points, labels):
    """The same for one of MOA's, with its loop in Java. Needs CapyMOA."""
    from tempfile import NamedTemporaryFile

    from capymoa import classifier
    from capymoa.evaluation import prequential_evaluation
    from capymoa.stream import ARFFStream

    with NamedTemporaryFile("w", suffix=".arff") as file:
        classes = ",".join(map(str, np.unique(labels)))
        header = "".join(f"@attribute x{at} numeric\n" for at in range(points.shape[1]))
        file.write(f"@relation stream\n{header}@attribute label {{{classes}}}\n@data\n")
        np.savetxt(file, np.column_stack([points, labels]), "%.10g", ",")
        file.flush()
        stream = ARFFStream(file.name)
        size = {} if name == "SAMkNN" else {"ensemble_size": 10}
        learner = getattr(classifier, name)(stream.get_schema(), **size)
        start = time.perf_counter()  # CPU time would charge it for the JVM's other threads
        result = prequential_evaluation(stream, learner, window_size=len(labels))
        return 1 - result.cumulative.accuracy() / 100, (time.perf_counter() - start) / len(labels)


class RunningMedian:
    def __init__(self):
        self.median = stats.Quantile(0.5)

    def learn_one(self, _, label):
        self.median.update(label)

    def predict_one(self, _):
        return self.median.get() or 0


DELAY_CLASSIFIERS = {
    "River kNN, defaults": neighbors.KNNClassifier,
    "River kNN, exact, k = 50": lambda: river_exact(50),
    "River logistic regression": linear_model.LogisticRegression,
    "River adaptive random forest": lambda: forest.ARFClassifier(seed=0),
}
DELAY_REGRESSORS = {
    "River KNNRegressor, exact, k = 50, median": lambda: neighbors.KNNRegressor(
        50, neighbors.LazySearch(window_size=1000), aggregation_method="median"
    ),
    "running median": RunningMedian,
}


def run_river_delayed(model, data, name, target, rows=None):
    """Labels, predictions and CPU seconds a row, with each label revealed at its `label_time`.

    Numbers are standardized as the stream goes, and categories are one-hot.
    """
    records = csv.read_csv(stream_file(data, name)).slice(0, rows).to_pylist()
    features = stream_config(data, name).features.values()
    categories = [each.field for each in features if each.kind == "category"]
    numbers = [
        field
        for each in features
        if each.kind != "category"
        for field in (each.field, each.lat, each.lon)
        if field
    ]
    labeled = [
        at for at, each in enumerate(records) if each["label_time"] and each[target] is not None
    ]
    moments = [(each["time"], True, at) for at, each in enumerate(records)]
    moments += [(records[at]["label_time"], False, at) for at in labeled]
    scaler, held, predicted = preprocessing.StandardScaler(), {}, np.zeros(len(records))
    is_class, start = hasattr(model, "predict_proba_one"), time.process_time()
    for _, is_query, at in sorted(moments):
        record = records[at]
        if at not in held:
            known = {field: record[field] for field in numbers if record[field] is not None}
            scaler.learn_one(known)
            held[at] = scaler.transform_one(known) | {
                f"{field}={record[field]}": 1.0 for field in categories
            }
        if not is_query:
            model.learn_one(held[at], bool(record[target]) if is_class else record[target])
        elif is_class:
            predicted[at] = model.predict_proba_one(held[at]).get(True, 0.0)
        else:
            predicted[at] = model.predict_one(held[at])
    scored = [at for at in labeled if at >= len(records) // 10]
    seconds = (time.process_time() - start) / len(records)
    return np.array([records[at][target] for at in scored]), predicted[scored], seconds
