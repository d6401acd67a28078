"""The shape of the package: its layers, its folders and its names."""

import ast
import graphlib
import re
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "stream_knn"
LAYERS = [
    *("errors", "gc_pause", "arrays", "structs", "jit", "config", "batch", "event_time"),
    *(
        "alert",
        "prediction",
        "features",
        "window",
        "index",
        "engine",
        "warm_up",
        "records",
        "state",
    ),
    *("model", "river", "kafka", "backtest", "infer_config", "condense", "cli"),
    *("__init__", "__main__"),
]
# Each part of the adaptive model has these, by design.
PART_NAMES = {"State", "CHECKPOINTED", "PER_CLASS"}

TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """The package's modules that it imports, within functions too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                names = (f"{node.module}.{alias.name}", node.module, f"{node.module}.__init__")
                yield from [name for name in names if name in TREES][:1]


def test_no_import_goes_against_the_layers():
    assert TREES
    for module in TREES:
        for imported in imports_of(module):
            layer, other = (LAYERS.index(each.split(".")[1]) for each in (module, imported))
            assert other <= layer, f"{module} imports {imported}"


def test_no_imports_form_a_cycle():
    graphlib.TopologicalSorter({module: set(imports_of(module)) for module in TREES}).prepare()


def test_no_folder_is_a_long_flat_list():
    folders = Counter(module.rpartition(".")[0] for module in TREES)
    assert max(folders.values()) < 20, folders.most_common(1)


def test_each_public_class_and_constant_has_one_meaning():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body:
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            names = [each.id for each in targets if isinstance(each, ast.Name)]
            for name in [node.name] if isinstance(node, ast.ClassDef) else names:
                if name[0].isupper() and name not in PART_NAMES:
                    homes[name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_the_version_is_the_newest_in_the_changelog():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version
