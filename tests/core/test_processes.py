"""Real children and grandchildren, and parents that are killed or that fork."""

import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from corral.core.processes.channel import Channel
from corral.core.processes.children import PIPE, start_process, started_here
from corral.core.processes.system import close_descriptor, make_room_for_links, open_link, quote, split_words
from tests.conftest import REPOSITORY
from tests.engine.test_workers import survivors
from tests.systems import IS_WINDOWS, OWN_TERMINAL, SLEEPER, posix_only, press_ctrl_c

# It ignores SIGTERM, and has one descendant in its own group and one in another session.
STUBBORN = f"""
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(*(subprocess.Popen({SLEEPER}, start_new_session=new).pid for new in (False, True)), flush=True)
time.sleep(60)
"""
PARENT = f"""
import os, sys, time
from corral.core.processes.children import start_process
child = start_process([sys.executable, "-c", {STUBBORN!r}], grace_seconds=0.1, needs_sigterm=True)
if hasattr(os, "fork") and os.fork() == 0:
    child.close()  # which is not a fork's to do
    sys.stdin.read()
    os._exit(0)
time.sleep(60)
"""


def family_in(output):
    grandchildren = [psutil.Process(int(word)) for word in output.readline().split()]
    return [grandchildren[0].parent(), *grandchildren]


def test_closing_ends_a_child_that_ignores_sigterm_and_all_that_it_started():
    before, others = psutil.Process().children(), started_here()
    child = start_process([sys.executable, "-c", STUBBORN], grace_seconds=0.05, stdout=PIPE)
    with child.stdout:
        family = family_in(child.stdout)
    assert (child.wait(0.01), started_here()) == (None, others)
    child.terminate()
    child.close()
    child.close()
    assert (child.poll(), survivors(family), psutil.Process().children()) == (
        1 if IS_WINDOWS else -signal.SIGKILL,
        [],
        before,
    )


def test_all_go_with_a_killed_parent_even_while_its_fork_lives():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=PIPE, stdout=PIPE) as parent:
        family = family_in(parent.stdout)
        assert survivors(family, 0.1) == family
        parent.kill()
        assert not survivors(family, 20)


def test_what_a_child_left_in_its_group_goes_on_close():
    child = start_process(
        [sys.executable, "-c", f"import subprocess; print(subprocess.Popen({SLEEPER}).pid); exit(3)"], stdout=PIPE
    )
    with child.stdout:
        left = psutil.Process(int(child.stdout.readline()))
    assert child.wait() == 3
    child.close()
    assert not survivors([left])


def test_a_program_that_cannot_run_leaves_no_guard(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(FileNotFoundError):
        start_process([tmp_path / "absent"])
    assert psutil.Process().children() == before


OBEDIENT = """
import signal, sys, time
from corral.core.processes.system import obey_terminate
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
obey_terminate()
print(flush=True)
time.sleep(600)
"""
ECHO = """
from corral.core.processes.channel import Channel
from corral.core.processes.system import inherited
channel = Channel(inherited({}))
channel.send(*channel.receive())
channel.close()
"""


def test_terminate_wakes_a_child_that_obeys_it():
    child = start_process([sys.executable, "-c", OBEDIENT], stdout=PIPE)
    with child.stdout, closing(child):
        child.stdout.readline()
        child.terminate()
        assert child.wait(60) == 7


def test_a_channel_carries_more_than_its_buffer_and_tells_of_the_childs_end():
    (ours, theirs), body = open_link(), bytes(range(256)) * 2**14
    child = start_process([sys.executable, "-c", ECHO.format(theirs)], descriptors=theirs)
    for descriptor in theirs:
        close_descriptor(descriptor)
    with closing(Channel(ours)) as channel, closing(child):
        assert not channel.wait(0)
        channel.send(5, body)
        assert channel.receive() == (5, body)
        assert channel.wait(60)
        with pytest.raises((EOFError, ConnectionError)):
            channel.receive()


@posix_only
def test_a_low_limit_on_open_files_is_raised_for_many_workers():
    import resource

    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        make_room_for_links(64)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 64 * 8
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("word", ["runs/a", r"C:\my runs\a", r"C:\runs", "it's"])
def test_a_quoted_word_stays_one_word(word):
    assert split_words(f"resume {quote(word)}") == ["resume", word]


SLOW_TO_SAVE = """
import time
try:
    print(flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.5)
    raise SystemExit(7)
"""


def test_ctrl_c_in_the_demo_leaves_time_to_save():
    command = [
        sys.executable,
        "-c",
        f"import run, sys; run.PYTHON = sys.executable; run.python('-c', {SLOW_TO_SAVE!r})",
    ]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=PIPE, **OWN_TERMINAL) as demo:
        demo.stdout.readline()
        press_ctrl_c(demo)
        assert demo.wait(60) == 7
