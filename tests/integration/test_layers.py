import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

from support import ROOT, run_python

# From the bottom up. A module imports only from its own layer and from those below it.
LAYERS = [
    "kernels",
    "checks errors migrations randomness serialization spreadsheet unpickling version",
    "data metrics",
    "models torch keras optim",
    "training",
    "storage inference",
    "mesh",
    "algorithms",
    "spark parallel",
    "report tracking",
    "api",
    "cli ml testing mlflow paramserver veles __init__ __main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "sparktrain").rglob("*.py")
}


def imports_of(path):
    """All of them, also those inside functions and those for types alone."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (name if (name := f"{node.module}.{each.name}") in FILES else node.module for each in node.names)


IMPORTS = {module: set(imports_of(path)) for module, path in FILES.items()}


def folder(module):
    return [*module.split("."), "__init__"][1]


def test_imports_point_down():
    pairs = ((module, each) for module, found in IMPORTS.items() for each in found & FILES.keys())
    assert [pair for pair in pairs if HEIGHT[folder(pair[1])] > HEIGHT[folder(pair[0])]] == []


def test_no_import_goes_in_a_circle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) >= len(FILES)  # A circle raises an error that names it.


def test_only_the_adapters_import_torch_and_nothing_below_spark_imports_pyspark():
    for module, found in IMPORTS.items():
        libraries = {each.partition(".")[0] for each in found}
        assert "torch" not in libraries or folder(module) in ("torch", "keras"), module
        assert "keras" not in libraries or folder(module) == "keras", module
        assert "pyspark" not in libraries or HEIGHT[folder(module)] >= HEIGHT["spark"], module


def test_only_the_session_folder_asks_whether_a_session_is_connect():
    asks = re.compile(r"\b(is_connect|is_remote|is_remote_only)\b|sql\.connect|isinstance\(.*(Connect|Classic)Cluster")
    packages = {module.rpartition(".")[0] for module, path in FILES.items() if asks.search(path.read_text())}
    assert packages == {"sparktrain.spark.session"}


def test_no_folder_has_more_than_fifteen_files():
    sizes = Counter(path.parent for path in FILES.values() if path.name != "__init__.py")
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


def test_importing_sparktrain_imports_neither_pyspark_nor_torch():
    code = "import sys, sparktrain.paramserver; print({'pyspark', 'torch'} & set(sys.modules))"
    assert run_python("-c", code).stdout.strip() == "set()"
