import ast
import collections
import importlib.metadata
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from jgrpo.data import loading
from tests.oldest import DEPENDENCIES

ROOT = Path(__file__).parents[1]


def names(requirements):
    return {re.match(r"[\w.-]+", text)[0].lower().replace("_", "-") for text in requirements}


def nodes():
    for path in (ROOT / "jgrpo").rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def imports():
    for node in nodes():
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names)


def test_the_dependencies_are_what_the_source_imports():
    modules = {name.partition(".")[0] for name in imports()}
    modules -= {*sys.stdlib_module_names, "jgrpo", "IPython"}  # Only a notebook imports the last.
    providers = importlib.metadata.packages_distributions()
    imported = names(name for module in modules for name in providers[module])
    assert imported == names(DEPENDENCIES)
    assert [requirement for requirement in DEPENDENCIES if ">=" not in requirement] == []


def test_no_library_is_patched_or_used_by_a_private_name():
    assert [name for name in imports() if re.search(r"\._[a-z]", name)] == []
    attributes = [node for node in nodes() if isinstance(node, ast.Attribute)]
    others = [a for a in attributes if getattr(a.value, "id", "") != "self"]
    private = {a.attr for a in others if re.match("_[a-z]", a.attr)}
    private -= {node.name for node in nodes() if isinstance(node, ast.FunctionDef)}
    assert private <= {"_replace", "_asdict", "_fields", "_make", "_exit"}  # Python documents them.
    assert "async_save" not in {a.attr for a in attributes if isinstance(a.ctx, ast.Store)}


def test_nothing_needs_the_triton_back_end_that_jax_has_removed():
    sources = (ROOT / "jgrpo").rglob("*.py")
    switch = "--xla_gpu_enable_triton_gemm"  # XLA's own use of it, which jgrpo turns off.
    assert [p for p in sources if "triton" in p.read_text().replace(switch, "").lower()] == []


@pytest.mark.slow
def test_the_wheel_has_every_file_of_the_package_and_no_other(tmp_path):
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=skipped)
    files = {path for path in (source / "jgrpo").rglob("*") if path.is_file()}
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source]
    subprocess.run(command, cwd=tmp_path, check=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        packed = {source / name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == files and source / "jgrpo/py.typed" in packed


def test_no_folder_holds_more_than_a_dozen_modules():
    modules = (path for path in (ROOT / "jgrpo").rglob("*.py") if path.stem != "__init__")
    ((folder, count),) = collections.Counter(path.parent for path in modules).most_common(1)
    assert count <= 12, folder


def test_the_data_cache_is_keyed_by_code_that_exists():
    assert [pattern for pattern in loading._CODE if not any((ROOT / "jgrpo").glob(pattern))] == []
