"""Real children and grandchildren, and parents that are killed or that fork."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from corral.core.processes.children import PIPE, start_process, started_here
from tests.engine.test_workers import survivors

# It ignores SIGTERM, and has one descendant in its own group and one in another session.
STUBBORN = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(*(subprocess.Popen(["sleep", "60"], start_new_session=new).pid for new in (False, True)), flush=True)
time.sleep(60)
"""
PARENT = f"""
import os, sys, time
from corral.core.processes.children import start_process
child = start_process([sys.executable, "-c", {STUBBORN!r}], grace_seconds=0.1, needs_sigterm=True)
if os.fork() == 0:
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
    assert (child.poll(), survivors(family), psutil.Process().children()) == (-signal.SIGKILL, [], before)


def test_all_go_with_a_killed_parent_even_while_its_fork_lives():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=PIPE, stdout=PIPE) as parent:
        family = family_in(parent.stdout)
        assert survivors(family, 0.1) == family
        parent.kill()
        assert not survivors(family, 20)


def test_what_a_child_left_in_its_group_goes_on_close():
    child = start_process(["sh", "-c", "sleep 60 & echo $!; exit 3"], stdout=PIPE)
    with child.stdout:
        left = psutil.Process(int(child.stdout.readline()))
    assert child.wait() == 3
    child.close()
    assert not survivors([left])


def test_a_program_that_cannot_run_leaves_no_guard():
    before = psutil.Process().children()
    with pytest.raises(PermissionError):
        start_process([os.devnull])
    assert psutil.Process().children() == before
