"""The rules for imports within `stream_knn/kafka`."""

import re
from pathlib import Path

import stream_knn.kafka

FOLDER = Path(stream_knn.kafka.__file__).parent
SOURCES = {path.relative_to(FOLDER): path.read_text() for path in FOLDER.rglob("*.py")}
LAYERS = [
    *("__init__", "messages", "cursors", "marks", "topology", "aiokafka_internals", "connection"),
    *("cluster", "offsets", "health", "sink", "source", "shards", "group", "ops", "pipeline"),
    *("speaking", "worker", "tools"),
]


def test_each_part_imports_only_from_those_before_it():
    for path, text in SOURCES.items():
        own = LAYERS.index(path.with_suffix("").parts[0])
        for imported in re.findall(r"from stream_knn\.kafka\.(\w+)", text):
            assert LAYERS.index(imported) <= own, f"{path} imports {imported}"


def test_two_files_reach_past_the_public_interface_of_aiokafka():
    internal = re.compile(r"aiokafka\.(?!abc|admin|errors)\w+[\w.]* import")
    reaching = {path.as_posix() for path, text in SOURCES.items() if internal.search(text)}
    assert reaching == {"aiokafka_internals.py", "group/assignor.py"}
