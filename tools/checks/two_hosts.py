"""Runs the library on two hosts that it makes on this machine, and then cuts the link between them.

Each host has its own network, processes and /dev/shm, and no route but to the other. It needs root and iproute2.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")
CUT_TIMEOUT = timedelta(seconds=2)
LIMIT_SECONDS = 400


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, timeout=30)


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    """The names of their network namespaces."""
    hosts = [f"sharded-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("-n", hosts[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", hosts[1])
        for host, address in zip(hosts, ADDRESSES, strict=True):
            ip("-n", host, "address", "add", f"{address}/24", "dev", "cable")
            for link in "lo", "cable":
                ip("-n", host, "link", "set", link, "up")
        yield hosts


@contextmanager
def torchrun(hosts: list[str], ranks_each: int, *arguments: str) -> Iterator[list[subprocess.Popen]]:
    """Waits for both launchers at the end. Killing one ends every process of its host."""
    isolated = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    isolated += ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={ranks_each}"]
    launcher += [f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "TORCH_CPP_LOG_LEVEL": "ERROR"}  # it warns that the hosts have no names
    launchers = []
    try:
        for number, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, *isolated, *launcher, f"--node-rank={number}", *arguments]
            launchers.append(subprocess.Popen(command, env=environment))
        yield launchers
        for process in launchers:
            if process.wait(LIMIT_SECONDS):
                raise SystemExit(f"torchrun exited with {process.returncode}")
    finally:
        for process in launchers:
            process.kill()
            process.wait()


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up after {LIMIT_SECONDS} s")
        time.sleep(0.05)


def be_a_rank(folder: Path) -> None:
    import torch
    import torch.distributed as dist

    import sharded
    from sharded import compat

    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), sharded.Mesh((2, 2), names=("host", "core"))
    whole = torch.arange(35.0).view(5, 7)
    x = sharded.shard_tensor(whole, sharded.MeshShardingSpec(mesh, {0: "host", 1: "core"}))
    for axis, dim, transport in ("core", 1, "shm"), ("host", 0, "gloo"):
        with sharded.trace() as traced:
            total = x.sum(dim).relu()
        assert {event.transport for event in traced.events} == {transport}, str(traced)
        assert torch.equal(total.full_tensor(), whole.sum(dim))
        if rank == 0:
            print(f"the sum over the {axis} axis used {transport}, and matches torch", flush=True)

    (folder / f"ready-{rank}").touch()
    wait_until((folder / "cut").exists)
    for process_group in compat.live_process_groups():
        process_group.set_timeout(CUT_TIMEOUT)
    try:
        x.sum(0).relu()
    except sharded.CollectiveError as error:
        sys.stdout.write(f"CollectiveError: {error}\n")
    else:
        raise SystemExit("a sum crossed a link that is down")
    dist.destroy_process_group()  # a Gloo thread that still runs while Python exits aborts the process


def run_mesh_and_cut(hosts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name, torchrun(hosts, 2, __file__, "--rank-in", name) as launchers:
        folder = Path(name)
        wait_until(lambda: len(os.listdir(folder)) == 4 or any(each.poll() is not None for each in launchers))
        print("cutting the link", flush=True)
        ip("-n", hosts[1], "link", "set", "cable", "down")
        (folder / "cut").touch()
        wait_until(lambda: len(list(folder.glob("done-*"))) == 4 or any(each.poll() is not None for each in launchers))
        ip("-n", hosts[1], "link", "set", "cable", "up")  # the launchers wait for each other before they exit


def run_generate(hosts: list[str], model: str) -> None:
    if not Path(model).is_dir():  # the hosts can't download it
        from huggingface_hub import snapshot_download

        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"])
    with torchrun(hosts, 1, "-m", "sharded", "generate", "--model", model, "--max-new-tokens", "16", "--check"):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="to generate with (%(default)s)")
    parser.add_argument("--mesh-only", action="store_true", help="leave out `sharded generate`")
    parser.add_argument("--rank-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_in:
        be_a_rank(args.rank_in)
        (args.rank_in / f"done-{os.environ['RANK']}").touch()
        return
    if os.geteuid():
        raise SystemExit("making network namespaces needs root")
    with two_hosts() as hosts:
        if not args.mesh_only:
            run_generate(hosts, args.model)
        run_mesh_and_cut(hosts)


if __name__ == "__main__":
    main()
