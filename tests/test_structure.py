"""Imports point one way, and private APIs stay in one file."""

import ast
import graphlib

from tests.paths import ROOT

# From the top down. A module may import from its own level and from later ones.
LEVELS = [
    ["__main__", "__init__", "cli"],
    ["train", "integrations"],
    ["api", "apply"],
    ["lora", "checkpoint", "loss", "optim", "planner", "routing", "serving"],
    ["parallel"],
    ["experts", "models", "state", "config"],
    ["distributed", "data", "timings"],
    ["errors", "_compat", "run_files", "partial_files"],
    ["redaction"],
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}
PACKAGE = ROOT / "moe_parallel"


def imports(path):
    """Those that run, and so not those for the type checker."""
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if ast.unparse(getattr(node, "test", ast.Pass())) != "TYPE_CHECKING"]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_levels():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for package, *rest in (name.split(".") for name in imports(path)):
            assert package != "moe_parallel" or LEVEL[rest[0]] >= LEVEL[part], (path, rest)
            private = [word for word in rest if word.startswith("_") and word != "_compat"]
            assert part == "_compat" or not private, (path, rest)


def test_no_modules_import_each_other_in_a_ring():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {
        module: {other for name in imports(path) for other in (name, name.rpartition(".")[0]) if other in modules}
        for module, path in modules.items()
    }
    assert sum(map(len, graph.values())) > len(modules)
    graphlib.TopologicalSorter(graph).prepare()


def test_the_kernels_know_nothing_of_ranks_or_models():
    assert not (ROOT / "kernels/__init__.py").exists()
    for path in (ROOT / "kernels").rglob("*.py"):
        assert not [name for name in imports(path) if name.startswith(("moe_parallel", "transformers", "torch.dist"))]


def test_no_test_patches_by_a_bare_assignment():
    """That would go on passing once the name has moved. `mock.patch.object` refuses a name that is not there."""
    paths = [path for path in (ROOT / "tests").rglob("*.py") if path.parent.name != "simulated_gpu"]
    for path in paths:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
        stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
        patched = [target for target in map(ast.unparse, stores) if target.partition(".")[0] in imported]
        assert not patched, path
