"""Two jobs whose actors mark steps: one on two recorded nodes, one on a node that is not.

Arguments: a folder to work in, and the second job's runtime_env as JSON.
"""

import json
import os
import sys

from tests.support.programs.play_rank import HOUR, play
from tests.support.ray_cluster.nodes import HOSTS, Cluster


class Worker:
    def work(self, rank, ranks, clock):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % 2), WORLD_SIZE=str(ranks))
        play(rank, ranks, clock)
        return os.environ["PYTHONPATH"]


def run_job(ray, hosts, runtime_env=None):
    actor = ray.remote(Worker)
    workers = [
        actor.options(num_cpus=0, resources={host: 1}, runtime_env=runtime_env).remote()
        for host in hosts
    ]
    clocks = [(1 + 5 * HOSTS.index(host)) * HOUR for host in hosts]
    results = ray.get([w.work.remote(i, len(hosts), clocks[i]) for i, w in enumerate(workers)])
    for worker in workers:
        ray.kill(worker)
    return results


def main(work, runtime_env):
    cluster = Cluster(work, sys.executable)
    for host in HOSTS:
        cluster.start(host, record=host != "node-c")
    import ray  # It reads the cluster's variables when it is imported.

    ray.init()
    run_job(ray, ["node-b", "node-b", "node-a", "node-a"])
    python_paths = run_job(ray, ["node-c", "node-c"], json.loads(runtime_env))
    (cluster.work / "python-path").write_text(python_paths[0])
    ray.shutdown()
    cluster.stop()


main(*sys.argv[1:])
