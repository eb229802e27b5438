"""No folders import each other, private APIs stay in one file, and the set-up of a run is written once."""

import ast
import graphlib
import re
from collections import defaultdict

from moe_parallel.data.batching import cache
from moe_parallel.options.commands import COMMANDS
from tests.paths import ROOT

PACKAGE = ROOT / "moe_parallel"
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}
# From the top down. A file or a folder imports only from those that come after it.
ORDER = """
    __main__ __init__ cli verify post_training inference report train answers convert integrations api options
    resolve apply loading adapters checkpoint export lora pretrained loss routing planner optim parallel experts state
    models config data files distributed _compat progress terminal errors redaction
""".split()  # noqa: SIM905


def imports(path):
    """Yield what a file imports anywhere, in a function and for the type checker too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(path):
    return [tuple(name.split(".")[1:]) for name in imports(path) if name.startswith("moe_parallel.")]


def functions():
    """Yield each function and method of the package, with its file."""
    for module, path in MODULES.items():
        nodes = ast.walk(ast.parse(path.read_text()))
        yield from (("/".join(module), node) for node in nodes if isinstance(node, ast.FunctionDef))


def callers_of(name):
    calls = ((module, function, node) for module, function in functions() for node in ast.walk(function))
    return {
        f"{module}:{function.name}"
        for module, function, node in calls
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == name
    }


def test_imports_point_down():
    for module, path in MODULES.items():
        for other in own_imports(path):
            assert ORDER.index(other[0]) >= ORDER.index(module[0]), (module, other)
            assert not [word for word in other if word.startswith("_") and word != "_compat"], (module, other)


def test_no_folders_or_files_import_each_other():
    """In every folder, its files and its subfolders import one way, where a subfolder counts as one."""
    graph = defaultdict(set)
    for module, path in MODULES.items():
        for other in own_imports(path):
            depth = next((n for n, (a, b) in enumerate(zip(module, other, strict=False), 1) if a != b), None)
            if depth:
                graph[module[:depth]].add(other[:depth])
    assert ("pretrained",) in graph["export",]
    graphlib.TopologicalSorter(graph).prepare()


def test_one_function_builds_a_model_from_a_name():
    """The others make a model with no weights from a config that they have, to look at it or to copy it."""
    assert callers_of("build_empty") == {
        "pretrained/build:build",
        "pretrained/own_code:uses_own_code",
        "models/classes:find_two_classes",
        "models/shrink:layers_needed",
        "lora/fit:_for_its_class",
        "integrations/reference:build_reference",
    }
    assert callers_of("uses_own_code") == {"resolve:resolve", "lora/fit:fit_adapter"}
    assert callers_of("hf_hub_download") == {"pretrained/repo:_download"}


def test_few_functions_take_all_the_options():
    of_everything = "|".join(
        ["Options", "AnyOptions", "Group", "RunCommand", *(cls.__name__ for cls, _ in COMMANDS.values())]
    )
    takers = [
        f"{module}:{function.name}"
        for module, function in functions()
        if not module.startswith(("options/", "cli/"))
        and re.search(rf"\b({of_everything})\b", ast.unparse(function.args))
    ]
    assert "train/run:run" in takers
    assert len(takers) <= 11, takers


def test_methods_are_wrapped_and_warnings_given_in_one_place():
    patterns = {
        r"\.__class__ =|\.(generate|forward) =|\[\"(generate|forward)\"\] =": {"models/patching", "_compat"},
        r"warnings\.warn\(|logger\.warning\(": {"errors"},
        r"unittest": set(),
    }
    for pattern, homes in patterns.items():
        assert {"/".join(module) for module, path in MODULES.items() if re.search(pattern, path.read_text())} == homes


def test_the_token_cache_hashes_all_the_code_that_tokenizes():
    assert cache.TOKENIZING_CODE == PACKAGE / "data"


def test_tests_import_shared_code_from_support_modules():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not [name for name in imports(path) if re.match(r"tests\b.*\.(test_|conftest)", name)], path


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
