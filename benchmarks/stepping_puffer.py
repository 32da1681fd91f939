"""PufferLib's column of the stepping benchmark. It runs in PufferLib's own environment."""

import os
import statistics
import sys

import pufferlib.emulation
import pufferlib.vector

from benchmarks import stepping_envs


def main(factory_name, count):
    factory = getattr(stepping_envs, factory_name)
    batches = stepping_envs.random_batches(factory, count)

    def create(**buffers):
        return pufferlib.emulation.GymnasiumPufferEnv(env_creator=factory, **buffers)

    workers = {"backend": pufferlib.vector.Multiprocessing, "num_workers": len(os.sched_getaffinity(0))}
    rates = []
    for options in ({"backend": pufferlib.vector.Serial}, workers):
        envs = pufferlib.vector.make(create, num_envs=count, **options)
        envs.reset()
        rates.append(statistics.median(stepping_envs.timed(envs.step, batches, count, 0.3) for _ in range(5)))
        envs.close()
    print(max(rates))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
