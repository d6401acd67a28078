"""The model as a classifier and a regressor for River."""

from collections import deque
from collections.abc import Hashable
from typing import Any, Final

from river import base

from stream_knn.model import Model
from stream_knn.prediction import Estimate

Features = dict[Hashable, Any]

_TARGET: Final = "y"
# New features wait until this share of the window is new, which bounds the cost of rebuilding.
_REBUILD_SHARE: Final = 0.25


class _Adapter(base.Estimator):
    _kind: str

    def __init__(
        self,
        n_neighbors: int | None = None,
        window_size: int = 50_000,
        weights: str | None = None,
        metric: str = "euclidean",
        scale: str = "standard",
    ) -> None:
        self.n_neighbors, self.window_size = n_neighbors, window_size
        self.weights, self.metric, self.scale = weights, metric, scale
        self._model: Model | None = None
        self._kinds: dict[str, str] = {}
        # A model's features are fixed, while River's may grow, so it is then rebuilt from these.
        self._window: deque[dict[str, Any]] = deque(maxlen=window_size)
        self._since_built = 0

    def _learn(self, x: Features, y: str | float) -> None:
        record = _record(x)
        if not record.keys() <= self._kinds.keys():
            kinds = {name: _kind_of(value) for name, value in record.items()}
            self._kinds = kinds | self._kinds
        known = 0 if self._model is None else len(self._model.config.features)
        if len(self._kinds) > known and self._since_built >= int(
            _REBUILD_SHARE * len(self._window)
        ):
            self._build()
        if self._model is not None:
            record[_TARGET] = y
            self._model.learn_one(record)
            self._window.append(record)
            self._since_built += 1

    def _build(self) -> None:
        settings = {"adaptive": self.n_neighbors is None, "k": self.n_neighbors}
        features = dict(sorted(self._kinds.items()))
        self._model = Model.from_config(
            {
                "features": features,
                "targets": {_TARGET: self._kind},
                "window": {"size": self.window_size},
                "model": settings
                | {"weights": self.weights, "metric": self.metric, "scale": self.scale},
            }
        )
        self._since_built = 0
        for record in self._window:
            self._model.learn_one(record)

    def _estimate(self, x: Features) -> Estimate:
        if self._model is None:
            return Estimate(None)
        return self._model.predict_one(_record(x)).targets[_TARGET]


class KNNClassifier(_Adapter, base.Classifier):
    """Nearest-neighbor classifier. Text features are categories, and all others numbers.

    It is the adaptive model, unless `n_neighbors` asks for the textbook one. The other parameters
    are `window.size`, `model.weights`, `model.metric` and `model.scale` of a config.
    """

    _kind = "class"
    _labels: tuple[Any, ...] = ()

    @property
    def _multiclass(self) -> bool:
        return True

    def learn_one(self, x: Features, y: Any) -> None:
        # Labels go in by position, so that they come back as the objects that they were.
        labels = self._labels if y in self._labels else (*self._labels, y)
        self._learn(x, str(labels.index(y)))
        self._labels = labels

    def predict_proba_one(self, x: Features, **kwargs: Any) -> dict[Any, float]:
        shares = self._estimate(x).probabilities
        if not isinstance(shares, dict) or not shares:
            return {}
        return {label: shares.get(str(at), 0.0) for at, label in enumerate(self._labels)}

    def predict_one(self, x: Features, **kwargs: Any) -> Any:
        value = self._estimate(x).value
        return None if value is None else self._labels[int(value)]


class KNNRegressor(_Adapter, base.Regressor):
    """Nearest-neighbor regressor, with the parameters of `KNNClassifier`. It starts by saying 0."""

    _kind = "number"

    def learn_one(self, x: Features, y: float) -> None:
        self._learn(x, y)

    def predict_one(self, x: Features) -> float:
        return float(self._estimate(x).value or 0)


def _record(x: Features) -> dict[str, Any]:
    """The prefix keeps a feature named `id`, `time` or `y` from being taken for that field."""
    return {f"x:{name}": value for name, value in x.items() if value is not None}


def _kind_of(value: object) -> str:
    return "category" if isinstance(value, str) else "number"
