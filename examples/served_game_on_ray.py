"""Sample a served game from four Ray workers: python examples/served_game_on_ray.py [--server host:port]

Without a server it starts `corral serve corral/Tiles-v0`. Set RAY_ADDRESS to use a cluster, whose nodes must
be able to reach the server.
"""

import argparse
import re
import subprocess
import sys
import time
from contextlib import ExitStack

import corral

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--server")
parser.add_argument("--workers", type=int, default=4)
parser.add_argument("--steps", type=int, default=2000, help="from each worker, in each round")
parser.add_argument("--rounds", type=int, default=5)
options = parser.parse_args()

with ExitStack() as resources:
    game = f"rpc://{options.server}"
    if not options.server:
        command = [sys.executable, "-m", "corral", "serve", "corral/Tiles-v0", "--port", "0"]
        server = resources.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        resources.callback(server.terminate)
        game = re.search(r"rpc://[^\s,]+", server.stdout.readline())[0]

    # Each worker gets a world of its own on the server, and a copy of the policy.
    trainer = resources.enter_context(corral.Trainer(game, collector="ray", ray_workers=options.workers))
    for _ in range(options.rounds):
        started = time.perf_counter()
        batch = trainer.collect(options.workers * options.steps)
        rate, (steps, workers) = len(batch) / (time.perf_counter() - started), batch.rewards.shape
        print(
            f"{steps:,} steps from each of {workers} workers, at {rate:,.0f} a second; reward {batch.rewards.sum():g}"
        )
