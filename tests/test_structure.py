"""The shape of the code, as docs/code.md describes it."""

import ast
import graphlib
import re

from helpers import ROOT

# A package imports only from those after it, and from the modules at the top.
ORDER = ["cli", "compat", "demo_data", "show", "verification", "exporters", "conversion"]
ORDER += ["sources", "buffer", "store", "reader", "layout", "remote"]
ENTRANCES = {"replaytool", "replaytool.__main__"}

TEXTS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text("utf-8")
    for path in (ROOT / "replaytool").rglob("*.py")
}
TREES = {module: ast.parse(text) for module, text in TEXTS.items()}


def package(module):
    return [*module.split("."), ""][1]


def imports(module):
    """Each module that is imported, with the name taken from it. Late imports count too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, module
            for each in node.names:
                inner = f"{node.module}.{each.name}"
                yield (inner, "") if inner in TREES else (node.module, each.name)
        elif isinstance(node, ast.Import):
            yield from ((each.name, "") for each in node.names)


GRAPH = {module: {used for used, _ in imports(module) if used in TREES} for module in TREES}


def test_imports_run_one_way():
    def rank(module):
        return ORDER.index(package(module)) if package(module) in ORDER else len(ORDER)

    assert {package(m) for m in TREES if m.count(".") > 1} <= set(ORDER)
    for module in GRAPH.keys() - ENTRANCES:
        assert [u for u in GRAPH[module] if rank(u) < rank(module) or u in ENTRANCES] == [], module


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(TREES)


def test_only_the_command_line_imports_click_and_rich():
    users = {m for m in TREES for used, _ in imports(m) if used.split(".")[0] in ("click", "rich")}
    assert set(map(package, users)) == {"cli"}


def private_names(module, kinds):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, kinds):
            name = node.attr
        else:
            name = node.name if isinstance(node, ast.FunctionDef) and kinds is ast.Store else ""
        if re.fullmatch(r"_[a-z]\w*", name):
            yield name


def test_no_package_reaches_into_anothers_private_names():
    defined = {}
    for module in TREES:
        defined.setdefault(package(module), set()).update(private_names(module, ast.Store))
    everyones = set().union(*defined.values())
    for module in TREES:
        assert [name for used, name in imports(module) if used in TREES and name[:1] == "_"] == []
        foreign = everyones - defined[package(module)]
        assert foreign & set(private_names(module, ast.Load)) == set(), module


def test_shared_code_does_not_import_a_format():
    """Planning is the exception, since it reads a subset of a store without detecting it."""
    formats = "replaytool.sources.formats"
    users = {m for m in TREES if any(used.startswith(formats) for used in GRAPH[m])}
    outside = {
        m
        for m in users
        if not m.startswith((formats, "replaytool.exporters", "replaytool.compat.lerobot"))
    }
    assert outside == {"replaytool.sources.registry", "replaytool.conversion.plan"}


def test_only_one_module_knows_the_versions_of_libraries():
    pattern = r"version_info|version_of\(|__version__ *[<>=\[.]|NumpyVersion"
    knowing = [module for module, text in TEXTS.items() if re.search(pattern, text)]
    assert set(knowing) - ENTRANCES == {"replaytool.versions"}


def test_no_array_has_the_default_integer():
    """It has 32 bits on Windows with NumPy 1."""
    for module, tree in TREES.items():
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            text = ast.unparse(call)
            assert not re.fullmatch(r".*(\.astype\(|dtype=)int\)", text), (module, text)
            if ast.unparse(call.func) == "np.arange":
                assert "dtype" in [keyword.arg for keyword in call.keywords], (module, text)


def test_only_one_module_knows_the_system():
    pattern = r"""sys\.platform|os\.name|/proc\b
        |\b(fcntl|msvcrt|CDLL|WinDLL|PAGESIZE|madvise|SIGKILL)\b
        |import\ resource|shlex\.join|os\.(p(read|write)|fsync|replace|fork|register_at_fork)"""
    knowing = [module for module, text in TEXTS.items() if re.search(pattern, text, re.VERBOSE)]
    assert knowing == ["replaytool.system"]
