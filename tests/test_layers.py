"""Each layer of the package imports only from those below it."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "stream_knn"
LAYERS = [
    *("errors", "gc_pause", "arrays", "jit", "config", "batch", "event_time", "prediction"),
    *("features", "window", "index", "engine", "warm_up", "records", "state", "model", "river"),
    *("kafka", "backtest", "infer_config", "condense", "cli", "__init__", "__main__"),
]


def test_no_import_goes_against_the_layers():
    paths = list(PACKAGE.rglob("*.py"))
    assert paths
    for path in paths:
        layer = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for imported in re.findall(r"(?:from|import) stream_knn\.(\w+)", path.read_text()):
            assert LAYERS.index(imported) <= LAYERS.index(layer), f"{path} imports {imported}"
