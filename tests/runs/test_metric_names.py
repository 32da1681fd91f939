"""Whatever an env calls a metric, it stays one piece of text in every log."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from corral.runs.storage.logs import STEPS, column_name, read_progress
from tests.envs import Counter
from tests.runs.test_resume import resume
from tests.runs.test_trust import command
from tests.tasks import trainer_for

NAMES = [
    "a\rb",
    "c\n",
    "\x1b[2Jd",
    "e\0",
    "f\ud800",
    'g,"h"',
    "i;=1+1",
    "<b>",
    "\u202ej",
    "k" * 200_000,
    7,
    (1, 2),
    None,
]


class Odd(Counter):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, {**info, "episode_metrics": {name: index for index, name in enumerate(NAMES)}}


def test_every_row_and_metric_survives_a_resume(tmp_path, capsys):
    with trainer_for(Odd, out=tmp_path, log_every=64, eval_every=128, eval_episodes=1, verbose=True) as trainer:
        trainer.learn(192)
    with resume(tmp_path) as trainer:
        trainer.learn(64)
    rows = read_progress(tmp_path / "progress.csv")
    assert [row[STEPS] for row in rows] == [64, 128, 192, 256]
    columns = {column_name(f"rollout/{name}"): index for index, name in enumerate(NAMES)}
    assert all({name: row[name] for name in columns} == columns for row in rows)
    assert set(columns) <= set(EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"])
    command("eval", tmp_path, "--episodes", 1)
    for text in (capsys.readouterr().out, (tmp_path / "progress.csv").read_bytes().decode()):
        assert text.replace("\n", "").isprintable()
    page = (tmp_path / "report.html").read_text()
    assert "rollout/&lt;b&gt;" in page
    assert "\x1b" not in page


def test_an_env_that_never_ends_shows_its_reward_per_step(tmp_path, capsys):
    with trainer_for(lambda: Counter(10**9), out=tmp_path, verbose=True) as trainer:
        trainer.learn(64)
    assert "reward/step 1" in capsys.readouterr().out
    assert "Training reward per step" in (tmp_path / "report.html").read_text()


@given(st.text(st.sampled_from('=+-@;," \t\r\na') | st.characters(), max_size=300))
def test_no_cell_of_the_header_is_a_formula(name):
    csv.writer(line := io.StringIO()).writerow([STEPS, column_name(name)])
    assert column_name(column_name(name)) == column_name(name)
    for delimiter in ",;\t":
        (cells,) = csv.reader(io.StringIO(line.getvalue()), delimiter=delimiter)
        assert not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("{},a\rb\n1,5\n2,5\n", r"a\rb"),
        ("{},a\r\n1,5\n2,5\n", "a"),
        ("{},a\r\n1,5\r\n2,5\r\n", "a"),
        ("{},a\r1,5\r2,5\r", "a"),
    ],
)
def test_a_stored_log_is_read_whatever_its_carriage_returns_mean(text, name, tmp_path):
    (tmp_path / "progress.csv").write_bytes(text.format(STEPS).encode())
    assert read_progress(tmp_path / "progress.csv") == [{STEPS: 1, name: 5}, {STEPS: 2, name: 5}]
