import re


def test_bench_times_each_backend_and_names_a_setting(run_corral):
    result = run_corral("bench", "CartPole-v1", "--set", "n_envs=2", "--seconds", "0.02")
    assert result.returncode == 0, result.stderr
    for backend in ("auto", "inline", "process"):
        assert re.search(rf"[1-9][\d,]*  backend={backend}", result.stdout)
    assert result.stdout.splitlines()[-1].startswith("Best setting: ")


def test_bench_suggests_a_misspelt_setting(run_corral):
    result = run_corral("bench", "CartPole-v1", "--set", "nenvs=2")
    assert result.returncode == 1
    assert result.stderr == "error: corral bench has no setting 'nenvs'. Did you mean 'n_envs'?\n"
