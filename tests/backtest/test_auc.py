import numpy as np
import pytest
from sklearn import metrics

from stream_knn.backtest.auc import RiskHistogram


def test_calibration_error_uses_bins_of_equal_count():
    rng, risks = np.random.default_rng(0), RiskHistogram()
    predicted = np.sort(rng.random(1000) ** 3)
    happened = rng.random(1000) < predicted / 2
    risks.add(predicted, happened)
    expected = np.abs((predicted - happened).reshape(10, -1).mean(axis=1)).mean()
    assert risks.calibration_error() == pytest.approx(expected, abs=1e-4)
    acts = risks.decisions(np.array([0.3]))
    assert acts.precision[0] == pytest.approx(metrics.precision_score(happened, predicted >= 0.3))
    assert acts.recall[0] == pytest.approx(metrics.recall_score(happened, predicted >= 0.3))
