"""A user's program for torchrun, which makes its own group and never picks a GPU: own_group.py BACKEND FOLDER"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

import sharded
from tests.gpu.pools import pose_as_own_host

if __name__ == "__main__":
    backend, folder = sys.argv[1:]
    local_rank = int(os.environ["LOCAL_RANK"])
    if "ONE_HOST" not in os.environ:
        pose_as_own_host(local_rank)
    dist.init_process_group(None if backend == "default" else backend)
    model = sharded.from_pretrained(folder)
    assert model.device == torch.device("cuda", local_rank % torch.cuda.device_count())
    with ThreadPoolExecutor() as threads:
        tokens = threads.submit(model.generate, torch.tensor([[3, 4]], device="cuda"), max_new_tokens=4).result()
    sys.stdout.write(f"{tokens.tolist()}\n")
    dist.destroy_process_group()
