"""Runs a `corral` command, and prints the share of its time that went into baselines, the verdict and their evidence.

    python -m benchmarks.verdict_cost train Taxi-v4 --time 60s

Two runs differ by more than that share, so it samples the stack of one. `benchmarks.tasks --verdict-cost` uses it.
"""

import atexit
import json
import signal
import time

from corral.cli.app import main

INTERVAL = 0.01
FILES = ("diagnosing.py", "runs/recording.py", "info_totals.py", "fingerprint.py", "provenance.py", "verdicts.py")
FUNCTIONS = {"mean_infos", "add_rollout", "_reward_parts"}


class Sampler:
    def __init__(self) -> None:
        self.started = self.sampled = time.perf_counter()
        self.seconds = 0.0

    def sample(self, _, frame) -> None:
        """Native code holds signals back, so a sample stands for all the time since the last."""
        before, self.sampled = self.sampled, time.perf_counter()
        while frame and not (frame.f_code.co_filename.endswith(FILES) or frame.f_code.co_name in FUNCTIONS):
            frame = frame.f_back
        if frame:
            self.seconds += self.sampled - before

    def report(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps({"verdict_share": round(self.seconds / (time.perf_counter() - self.started), 4)}))


if __name__ == "__main__":
    sampler = Sampler()
    signal.signal(signal.SIGALRM, sampler.sample)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, INTERVAL, INTERVAL)
    atexit.register(sampler.report)
    main()
