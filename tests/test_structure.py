"""Imports point one way, and private APIs stay in one file."""

import ast

from tests.conftest import ROOT

# A module may import those on its own line and on later lines.
ORDER = [
    ["__main__", "__init__"],
    ["cli"],
    ["tools", "integrations"],
    ["train"],
    ["shard"],
    ["stages", "adapters", "data"],
    ["checkpoint"],
    ["parallel"],
    ["wrapped"],
    ["experts"],
    ["agreement"],
    ["layout", "devices", "shards", "flags", "local_weights"],
    ["messages", "private", "collectives", "gpus", "run_files", "allocator", "config_file"],
]
LEVEL = {name: level for level, names in enumerate(ORDER) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in (ROOT / "moe_parallel").rglob("*.py"):
        part = path.relative_to(ROOT / "moe_parallel").parts[0].removesuffix(".py")
        for name in imports(path):
            package, *rest = name.split(".")
            assert package != "moe_parallel" or LEVEL[rest[0]] >= LEVEL[part], (path, name)
            assert part != "data" or not name.startswith(("moe_parallel.experts", "moe_parallel.shard")), (path, name)
            assert part == "private" or not any(word.startswith("_") for word in rest), (path, name)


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
