"""Writes a set of hard tile levels: python -m benchmarks.hard_tiles FIRST_SEED COUNT > FILE

Each has a start and a food cell, drawn as `level="random"` draws them, whose shortest route is at least ten cells long
and climbs two ramps or more. hard_tiles.jsonl is `100000 300`. Nothing is tuned on it; unseen_tiles.jsonl is for that.
"""

import itertools
import json
import sys

import gymnasium

import corral  # noqa: F401 (it registers the env)


def hard_levels(first_seed: int):
    env = gymnasium.make("corral/Tiles-v0", obs="rays").unwrapped
    for seed in itertools.count(first_seed):
        _, info = env.reset(seed=seed)
        start = int(info["pose"][1]) * env.level.size + int(info["pose"][0])
        route = env.level.shortest_path(start, info["food"])
        if route.length >= 10 and route.ramps >= 2:
            yield env.level.to_data() | {"start": start, "food": info["food"]}, seed


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for level, seed in itertools.islice(hard_levels(first), count):  # noqa: B007
        print(json.dumps(level, separators=(",", ":")))
    print(f"{count / (seed - first + 1):.1%} of the levels were hard.", file=sys.stderr)
