import importlib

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
    monkeypatch.delattr(precompile.subprocess, "Popen")
    precompile.compile_ahead(kernel, (np.zeros(0),))()
    assert kernel(np.array([3.0])) == 3
    assert (len(kernel.stats.cache_hits), len(kernel.stats.cache_misses)) == (1, 0)


def test_without_that_process_the_first_call_compiles(kernel, monkeypatch):
    monkeypatch.setattr(precompile.sys, "executable", "/nowhere/python")
    precompile.compile_ahead(kernel, (np.zeros(0),))()
    assert kernel(np.array([3.0])) == 3
    assert len(kernel.stats.cache_misses) == 1


def test_a_second_request_waits_for_the_same_process(kernel, monkeypatch):
    precompile.compile_ahead(kernel, (np.zeros(0),))
    monkeypatch.delattr(precompile.subprocess, "Popen")
    precompile.compile_ahead(kernel, (np.zeros(0),))()
    assert kernel(np.array([3.0])) == 3
    assert not kernel.stats.cache_misses
