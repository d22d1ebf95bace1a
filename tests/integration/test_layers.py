import ast

from support import ROOT, run_python

LAYERS = {
    "data": 1,
    "optim": 1,
    "metrics": 1,
    "models": 1,
    "torch": 1,
    "training": 2,
    "mesh": 3,
    "paramserver": 4,
    "spark": 5,
    "parallel": 5,
    "tracking": 3,
    "ml": 6,
    "report": 6,
    "testing": 6,
    "cli": 7,
}
# A fitted model reaches up only once it is handed a Spark frame or a Hadoop URI or is to be shown, and a package
# once its master is asked for.
LATE_IMPORTS = {
    ("training/fitted.py", "report"),
    ("paramserver/__init__.py", "spark"),
    ("training/fitted.py", "spark"),
    ("training/saving.py", "spark"),
    ("training/fitted.py", "pyspark"),
}


def test_imports_point_down():
    upward = set()
    for path in (ROOT / "sparktrain").glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
                target = module.removeprefix("sparktrain.").split(".")[0]
                if {**LAYERS, "pyspark": 5}.get(target, 0) > LAYERS[path.parent.name]:
                    upward.add((f"{path.parent.name}/{path.name}", target))
                assert module.split(".")[0] != "torch" or path.parent.name == "torch"
    assert upward == LATE_IMPORTS


def test_importing_sparktrain_imports_neither_pyspark_nor_torch():
    code = "import sys, sparktrain.paramserver; print({'pyspark', 'torch'} & set(sys.modules))"
    assert run_python("-c", code).stdout.strip() == "set()"
