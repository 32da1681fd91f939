import importlib
import sys

import numpy as np
import pytest

from corral.core import precompile


@pytest.fixture
def kernel(tmp_path, monkeypatch, request):
    name = f"kernel_{request.node.name}"
    source = "from corral.core.jit import lean_kernel\n@lean_kernel\ndef first(values):\n    return values[0]\n"
    (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CORRAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(precompile, "available_cores", lambda: 2)
    return importlib.import_module(name).first


def test_another_process_fills_the_cache_once(kernel, monkeypatch):
    precompile.compile_ahead(kernel, (np.zeros(0),))()
    monkeypatch.delattr(precompile, "start_process")
    precompile.compile_ahead(kernel, (np.zeros(0),))()
    assert kernel(np.array([3.0])) == 3
    assert (len(kernel.stats.cache_hits), len(kernel.stats.cache_misses)) == (1, 0)


def test_without_that_process_the_first_call_compiles(kernel, monkeypatch):
    for name in ("executable", "_base_executable"):
        monkeypatch.setattr(precompile.sys, name, "/nowhere/python")
    precompile.compile_ahead(kernel, (np.zeros(0),))()
    assert kernel(np.array([3.0])) == 3
    assert len(kernel.stats.cache_misses) == 1


def test_a_second_request_waits_for_the_same_process(kernel, monkeypatch):
    precompile.compile_ahead(kernel, (np.zeros(0),))
    monkeypatch.delattr(precompile, "start_process")
    precompile.compile_ahead(kernel, (np.zeros(0),))()
    assert kernel(np.array([3.0])) == 3
    assert not kernel.stats.cache_misses


def in_a_later_run(kernel):
    return importlib.reload(sys.modules[kernel.py_func.__module__]).first


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:500],
        lambda data: data[::-1],
        lambda data: data[:900] + bytes(64) + data[964:],
    ],
    ids=["emptied", "cut", "garbage", "zeroed"],
)
def test_a_damaged_cache_is_compiled_again_and_mended(kernel, tmp_path, damage):
    kernel(np.zeros(1))
    (path,) = tmp_path.glob("cache/*/*")
    path.write_bytes(damage(path.read_bytes()))
    for hits in (0, 1):
        kernel = in_a_later_run(kernel)
        assert kernel._cache.wants((precompile.numba.float64[::1],), kernel.targetctx) == (not hits)
        assert (kernel(np.array([3.0])), len(kernel.stats.cache_hits)) == (3, hits)


def test_a_full_disk_costs_only_the_cache(kernel, tmp_path, caplog):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        result = kernel(np.array([3.0]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert result == 3
    assert "CORRAL_CACHE" in caplog.text
    assert not list(tmp_path.glob("cache/*/*"))
