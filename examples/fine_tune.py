"""Fine-tune a split model with LoRA, and load the adapter in one process.

Run with: python examples/fine_tune.py [--tensor 2] [--data 1]
With --data 2, two copies of the split model each take half of a batch, and torch's DistributedDataParallel joins them.
"""

import argparse
import tempfile

import peft
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import sharded

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["A shard is one rank's part of a tensor.", "A rank is one process of a group."]
STEPS = 4


def batch_of(texts, device):
    batch = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt").to(device)
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


def train(folder, copies, ranks_a_copy):
    device_type = "cuda" if "nccl" in dist.get_backend() else "cpu"
    mesh = dist.init_device_mesh(device_type, (copies, ranks_a_copy), mesh_dim_names=("data", "tensor"))
    base = sharded.from_pretrained(NAME, dtype=torch.float32, process_group=mesh.get_group("tensor"))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).train()
    # The ranks of one copy must get the same batch.
    batch = batch_of(TEXTS[mesh.get_local_rank("data") :: copies], base.device)

    trained = DistributedDataParallel(model, process_group=mesh.get_group("data"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(STEPS):
        loss = trained(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    if mesh.get_local_rank("data") == 0:  # all ranks of one copy
        model.save_pretrained(folder)
    with torch.no_grad():
        return model.eval()(**batch_of(TEXTS, base.device)).loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor", type=int, default=2, help="the ranks that share one copy of the model")
    parser.add_argument("--data", type=int, default=1, choices=[1, 2], help="the copies")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        loss = sharded.spawn(train, args.data * args.tensor, folder, args.data, args.tensor)[0]
        whole = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), folder)
    print(f"loss {loss:.3f}; matches torch: {abs(whole(**batch_of(TEXTS, 'cpu')).loss.item() - loss) < 1e-3}")
