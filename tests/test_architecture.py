"""Rules of the source's structure that import-linter cannot state."""

import ast
import graphlib
import re
from collections import Counter

import grimp

from corral.algorithms.registry import ALGORITHMS
from tests.conftest import REPOSITORY

SOURCE = REPOSITORY / "src" / "corral"
TREES = {path.relative_to(SOURCE): ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py")}


def test_no_imports_form_a_circle_not_even_late_or_type_only_ones():
    graph = grimp.build_graph("corral", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(TREES)


def test_no_class_name_is_used_for_two_things():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_only_its_own_file_the_registry_and_the_readers_know_an_algorithms_name():
    name = re.compile(rf"\b({'|'.join(ALGORITHMS)})\b", re.IGNORECASE)
    knowing = {"algorithms": {*ALGORITHMS, "registry", "__init__"}, "sb3": None, "zoo": None}
    found = []
    for path, tree in TREES.items():
        if path.parent.name in knowing and path.stem in (knowing[path.parent.name] or [path.stem]):
            continue
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            text = node.value if isinstance(node, ast.Constant) else getattr(node, "id", getattr(node, "module", ""))
            if node not in docstrings and name.search(str(text)):
                found.append(f"{path}:{node.lineno}")
    assert found == []


def test_only_core_processes_knows_how_to_start_and_end_a_process():
    calls = re.compile(
        r"subprocess|multiprocessing\.(Process|Pool|get_context)|.*\.ProcessPoolExecutor|psutil\..*(children|Popen)"
        r"|os\.(fork|forkpty|register_at_fork|kill|killpg|setpgid|setsid|wait|waitpid|system|popen|sched_setaffinity)"
        r"|os\.(exec|spawn|posix_spawn)\w*"
    )
    found = set()
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names = [node.module or "", *(f"{node.module}.{alias.name}" for alias in node.names)]
            found |= {(path.as_posix(), name) for name in names if calls.fullmatch(name)}
    # The crash guard is a program of its own, which imports nothing of Corral.
    assert {use for use in found if not use[0].startswith("core/processes/")} == {
        ("runs/faults/guard_main.py", "os.kill")
    }
