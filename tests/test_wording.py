"""Checks that the source keeps its message codes, its docstrings and the field's usual words."""

import ast
import inspect
import re

import pytest
from helpers import ROOT

import replaytool
from replaytool.sources import base

TEXTS = {path: path.read_text("utf-8") for path in (ROOT / "replaytool").rglob("*.py")}
NODES = [(path, node) for path, text in TEXTS.items() for node in ast.walk(ast.parse(text))]
CALLS = [(path, node) for path, node in NODES if isinstance(node, ast.Call)]


def code_expressions():
    """Yield each expression that is given as a message's code, or is assigned to be one."""
    for _, node in NODES:
        if isinstance(node, ast.keyword) and node.arg == "code":
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("Note.counted", "_Mismatch"):
            yield node.args[0]
        elif isinstance(node, ast.Assign) and re.fullmatch(
            r"code|\w+_CODE", ast.unparse(node.targets[0])
        ):
            yield node.value


def test_the_manual_lists_exactly_the_codes_in_use():
    constants = (node for each in code_expressions() for node in ast.walk(each))
    values = {node.value for node in constants if isinstance(node, ast.Constant)}
    used = {value for value in values if isinstance(value, str)}
    tables = (ROOT / "docs/messages.md").read_text("utf-8").partition("\n## ")[2]
    first_cells = re.findall(r"^\| (`.*?) \|", tables, re.MULTILINE)
    assert used == set(re.findall(r"`(.*?)`", " ".join(first_cells)))


def test_every_note_finding_and_warning_has_a_code():
    for path, call in CALLS:
        name, place = ast.unparse(call.func), f"{path}:{call.lineno}"
        is_restored = any(isinstance(argument, ast.Starred) for argument in call.args)
        if name in ("Note", "Finding", "ReplayWarning") and not is_restored:
            assert "code" in [keyword.arg for keyword in call.keywords], place
        if name == "warnings.warn":
            assert "ReplayWarning(" in ast.unparse(call), place


def test_every_module_has_a_docstring():
    modules = [(path, node) for path, node in NODES if isinstance(node, ast.Module)]
    assert [path for path, node in modules if not ast.get_docstring(node)] == []


def public_callables():
    """Yield each public function and method, with the docstring that should describe it."""
    for module in (replaytool, base):
        for name in module.__all__:
            item = getattr(module, name)
            if inspect.isfunction(item):
                yield name, item, item.__doc__
            elif inspect.isclass(item):
                for key, member in inspect.getmembers(item, inspect.isfunction):
                    # The default of a dataclass field may be a function too, under another name.
                    is_method = member.__name__ == key and not key.startswith("_")
                    if is_method and member.__module__.startswith("replaytool"):
                        yield f"{name}.{key}", member, inspect.getdoc(member)


def test_public_docstrings_name_every_argument():
    undocumented = [
        f"{name}({argument})"
        for name, function, docstring in public_callables()
        for argument in inspect.signature(function).parameters
        if not docstring or (argument != "self" and not re.search(rf"\b{argument}\b", docstring))
    ]
    assert not undocumented, ", ".join(undocumented)


@pytest.mark.parametrize("word", ["border", "data set", "passed.over", "whole number"])
def test_the_fields_usual_words_are_used(word):
    pages = {path: path.read_text("utf-8") for path in (ROOT / "docs").glob("*.md")}
    assert [path for path, text in (TEXTS | pages).items() if re.search(word, text, re.I)] == []
