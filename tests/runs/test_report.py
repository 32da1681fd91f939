import json
import os
import re
import shutil
import subprocess
from html import unescape
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.core.errors import InputError
from corral.reporting.report import page as page_module
from corral.reporting.report import reporter
from corral.reporting.report.charts import Curve, short_number, ticks
from corral.reporting.report.groups import read_groups
from corral.reporting.report.page import page
from corral.reporting.viewing.video_files import write_video
from tests.runs.test_video import QUICK, Lamp, flat

MARKUP = "\"'><img src=x onerror=alert(1)><script>"
HEADER = "time/total_timesteps,rollout/ep_rew_mean,time/env_seconds,time/update_seconds\n"


def make_run(path, returns=(1, 2, 3), **settings):
    path.mkdir(parents=True)
    (path / "config.yaml").write_text(yaml.safe_dump({"env": "Toy-v0", "seed": 0, "gamma": 0.9, **settings}))
    rows = (f"{100 * (index + 1)},{value},{index + 1},{3 * index + 3}\n" for index, value in enumerate(returns))
    (path / "progress.csv").write_text(HEADER + "".join(rows))
    return path


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += f"{data} "


def test_seeds_form_groups_and_only_real_differences_are_listed(tmp_path):
    make_run(tmp_path / "a0")
    make_run(tmp_path / "a1", (3, 4, 5), seed=1, wandb_kwargs={"name": "private"})
    make_run(tmp_path / "b0", gamma=0.5)
    groups = read_groups([tmp_path, tmp_path / "a0"])
    assert [[run.name for run in group.runs] for group in groups] == [["a0", "a1"], ["b0"]]
    html = page(groups)
    assert html.count('class="band"') == 1
    assert "Setting gamma=0.9 gamma=0.5 gamma 0.9 0.5 \n" in Parsed(html).text
    assert "env 25%" in html
    assert "private" not in html


def test_a_band_covers_only_the_runs_that_reach_each_step():
    short, long = (np.array([0.0, 10]), np.array([0.0, 10])), (np.array([0.0, 5, 20]), np.array([2.0, 1, 4]))
    curve = Curve.across(0, [short, long])
    assert curve.x.tolist() == [0, 5, 10, 20]
    assert curve.mean.tolist() == [1, 3, 6, 4]
    assert (curve.low.tolist(), curve.high.tolist()) == ([0, 1, 2, 4], [2, 5, 10, 4])
    seconds = Curve.across(0, [(np.array([0.0, 20]), np.array([0.0, end])) for end in (2, 6)])
    assert curve.against(seconds).x.tolist() == [0, 1, 2, 4]


def test_a_long_curve_is_thinned_and_keeps_its_shape():
    x = np.arange(5000.0)
    curve = Curve.across(0, [(x, 3 * x)])
    assert len(curve.x) < 250
    assert (curve.x[0], curve.x[-1]) == (0, 4999)
    np.testing.assert_allclose(curve.mean, 3 * curve.x)


@given(st.floats(-1e100, 1e100), st.floats(-1e100, 1e100))
def test_ticks_are_few_distinct_and_enclose_the_data(one, other):
    low, high = sorted((one, other))
    levels = ticks(low, high, 5)
    slack = 1e-9 * (levels[-1] - levels[0])
    assert levels[0] - slack <= low <= high <= levels[-1] + slack
    assert 2 <= len({short_number(level, 6) for level in levels}) == len(levels) <= 8


def test_names_and_settings_stay_text_and_run_nothing(tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    one = make_run(tmp_path / MARKUP, env=MARKUP, algo=MARKUP, seed=MARKUP, **{MARKUP: [MARKUP]})
    other = make_run(tmp_path / "other", env=f"{tmp_path}/trap.py:Env")
    (one / "progress.csv").write_text(f'time/total_timesteps,"rollout/"{MARKUP}"\n1,2\n')
    (one / "videos").mkdir()
    (one / "videos" / f"{MARKUP}.mp4").touch()
    for paths in ([one], [one, other]):
        parsed = Parsed(page(read_groups(paths)))
        assert not {"script", "img"} & set(parsed.tags)
        assert "onerror" not in parsed.attributes
        assert f"rollout/{MARKUP}" in parsed.text
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("config.yaml", b"a: [", "settings of run are unknown"),
        ("config.yaml", b"env: !!python/object/apply:os.getcwd []", "settings of run are unknown"),
        ("config.yaml", b"1: !!set {a}\nenv: !!binary aGk=", "<polyline"),
        ("config.yaml", None, "<polyline"),
        ("progress.csv", None, "no rows"),
        ("progress.csv", bytes(range(256)) * 9, "run"),
        ("progress.csv", b"x" * 200_000 + b"\n", "cannot be read"),
        ("progress.csv", f"{HEADER}1,nan\n2,inf\nnan,1\n3,1e308\n4,5\n5,x\n6,".encode(), "5 at 4 steps"),
        ("progress.csv", f"\ufeff{HEADER}1,2\n\n".replace("\n", "\r\n").encode(), "2 at 1 steps"),
    ],
    ids=range(9),
)
def test_damaged_folders_still_give_a_page(tmp_path, name, content, expected):
    path = make_run(tmp_path / "run") / name
    path.unlink() if content is None else path.write_bytes(content)
    html = page(read_groups([path.parent]))
    assert expected in html
    assert not re.search(r"\b(nan|inf)\b", html)


def test_what_is_no_run_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file", tmp_path / "absent"):
        with pytest.raises(InputError, match="no run folder"):
            read_groups([path])


def test_the_newest_video_is_embedded_within_the_limit_and_links_are_not(tmp_path, monkeypatch):
    videos = make_run(tmp_path / "run") / "videos"
    os.utime(write_video(videos / "z.mp4", [flat(0)], 30), (1, 1))
    write_video(videos / "new.gif", [flat(0)], 30)
    (videos / "zz.mp4").symlink_to(tmp_path / "run" / "config.yaml")
    assert re.findall(r'src="([^;]*)', page(read_groups([tmp_path]))) == ["data:image/gif"]
    monkeypatch.setattr(page_module, "MAX_VIDEO_BYTES", 10)
    html = page(read_groups([tmp_path]))
    assert "too large" in html
    assert "base64" not in html


def test_a_run_writes_its_report_first_and_last_but_not_after_each_short_call(tmp_path, monkeypatch):
    def reported():
        return re.search(r"<dt>Steps</dt><dd>(\d+)", (tmp_path / "report.html").read_text())[1]

    monkeypatch.setattr(reporter, "_SECONDS_BETWEEN_REPORTS", 1e6)
    with corral.Trainer(Lamp, out=tmp_path, n_envs=2, **QUICK) as trainer:
        trainer.learn(16).learn(16)
        assert reported() == "16"
    assert reported() == "32"


def test_a_report_that_fails_is_a_notice(tmp_path, caplog):
    with corral.Trainer(Lamp, out=tmp_path, n_envs=2, **QUICK) as trainer:
        (tmp_path / "report.html").mkdir()
        trainer.learn(16)
    assert "The report was not written" in caplog.text


def test_the_command(tmp_path, run_corral):
    make_run(tmp_path / "a")
    (make_run(tmp_path / "b") / "progress.csv").unlink()
    result = run_corral("report", "a", "b")
    assert (result.stdout, result.stderr) == ("Wrote report.html\n", "b has no rows in its progress.csv.\n")
    assert "<h1>2 runs</h1>" in (tmp_path / "report.html").read_text()
    assert "must end in .html" in run_corral("report", "a", "--out", "a/progress.csv").stderr


# The report forbids scripts, so a page around it takes the measurements.
INSPECTOR = """<iframe src="report.html" width="380" height="600"></iframe><script>
onload = async () => {
  const page = frames[0].document, video = page.querySelector("video");
  if (video.readyState < 1 && !video.error)
    await new Promise(done => video.onloadedmetadata = video.onerror = done);
  document.body.textContent = JSON.stringify({
    title: page.querySelector("h1").textContent,
    video: [video.videoWidth, video.duration],
    lines: [...page.querySelectorAll("polyline")].map(line => line.getBoundingClientRect().width),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    background: getComputedStyle(page.body).backgroundColor,
    requests: frames[0].performance.getEntriesByType("resource").length,
  });
}</script>"""


def test_in_a_browser_on_a_narrow_dark_screen(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("Chromium is not installed")
    run = make_run(tmp_path / MARKUP)
    write_video(run / "videos" / "a.mp4", [flat(90)] * 20, 10)
    page_module.write_report(read_groups([run]), tmp_path / "report.html")
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--dump-dom",
        "--disable-component-update",
        "--disable-sync",
        "--allow-file-access-from-files",
        "--force-dark-mode",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    command = [browser, *flags, (tmp_path / "inspector.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    (line,) = seen.pop("lines")
    assert line > 100
    expected = {"video": [640, 2], "overflow": 0, "requests": 0, "background": "rgb(15, 18, 24)"}
    assert seen == {"title": MARKUP, **expected}
