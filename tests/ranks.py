"""Real processes on loopback that live through many tests, since each is slow to warm up."""

import importlib.util
import multiprocessing
import os
import pickle
import socket
import sys
import traceback
from functools import cache
from pathlib import Path

SECONDS = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(rank, size, port):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": loopback}
    return where | {"RANK": str(rank), "WORLD_SIZE": str(size), "OMP_NUM_THREADS": "1"}


@cache
def _module(path):
    specification = importlib.util.spec_from_file_location(Path(path).stem, path)
    sys.modules[specification.name] = module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def _serve(connection, variables):
    os.environ.update(variables)
    import torch

    torch.set_num_threads(1)
    for path, name, arguments in iter(connection.recv, None):
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            # The connection's own pickler would pass tensors through shared memory.
            connection.send((pickle.dumps(getattr(_module(path), name)(*arguments)), None))
        except BaseException:
            connection.send((None, traceback.format_exc()))


class World:
    def __init__(self, size, **variables):
        context, port = multiprocessing.get_context("forkserver"), free_port()
        context.set_forkserver_preload(["fuseline.distributed", "torch._dynamo", "pytest"])
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            own = os.environ | environment(rank, size, port) | variables
            self.processes.append(context.Process(target=_serve, args=(theirs, own), daemon=True))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()

    def send(self, function, *arguments):
        for connection in self.connections:
            connection.send((function.__code__.co_filename, function.__name__, arguments))

    def receive(self, rank):
        assert self.connections[rank].poll(SECONDS), f"rank {rank} hangs"
        result, failure = self.connections[rank].recv()
        assert failure is None, f"on rank {rank}:\n{failure}"
        return pickle.loads(result)

    def run(self, function, *arguments):
        """Calls a function of a test module on every rank. A failure ends this world, whose ranks may be stuck."""
        self.send(function, *arguments)
        waiting, results = dict(zip(self.connections, range(len(self.connections)), strict=True)), {}
        try:
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), SECONDS)
                assert ready, f"ranks {sorted(waiting.values())} hang"
                rank = waiting.pop(ready[0])
                results[rank] = self.receive(rank)
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
