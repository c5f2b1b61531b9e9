"""Runs a script under `torchrun` on two hosts, which are network namespaces of this one with a slow link between them.

    python benchmarks/two_hosts.py 200e6 benchmarks/split_volume.py speed --bandwidth 25e6

The first argument is the link's bits a second. It needs Linux, iproute2 and the right to make namespaces.
"""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

# The namespaces have no route to anything but each other.
ADDRESSES, LINK = ("10.77.0.1", "10.77.0.2"), "link0"


def call(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, number):
        self.number, self.name = number, f"fuseline-{os.getpid()}-{number}"

    def start(self, arguments, variables=(), **options):
        rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", "--rdzv-id=run"]
        # Both have this machine's name, by which they would otherwise find each other.
        own = [f"--rdzv-conf=is_host={int(self.number == 0)}", f"--local-addr={ADDRESSES[self.number]}"]
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--nproc-per-node=1",
            *rendezvous,
            *own,
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"} | dict(variables)
        return subprocess.Popen(["ip", "netns", "exec", self.name, *torchrun, *arguments], env=environment, **options)

    def set_link(self, state):
        call(f"ip -n {self.name} link set {LINK} {state}")

    def kill(self):
        for process in call(f"ip netns pids {self.name}").split():
            with suppress(ProcessLookupError):
                os.kill(int(process), signal.SIGKILL)


@contextmanager
def two_hosts(bits_per_second):
    with ExitStack() as undo:
        first, second = hosts = Host(0), Host(1)
        for host in hosts:
            call(f"ip netns add {host.name}")
            undo.callback(call, f"ip netns delete {host.name}")
            undo.callback(host.kill)
        call(f"ip -n {first.name} link add {LINK} type veth peer name {LINK} netns {second.name}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            call(f"ip -n {host.name} address add {address}/30 dev {LINK}")
            call(f"ip -n {host.name} link set lo up")
            call(f"tc -n {host.name} qdisc add dev {LINK} root tbf rate {bits_per_second:.0f} burst 128k latency 100ms")
            host.set_link("up")
        yield hosts


if __name__ == "__main__":
    with two_hosts(float(sys.argv[1])) as both:
        sys.exit(max(process.wait() for process in [host.start(sys.argv[2:]) for host in both]))
