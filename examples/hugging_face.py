"""Generate text with a Hugging Face model, of which each rank loads only its slices.

Run with: torchrun --nproc-per-node 2 examples/hugging_face.py [model]
"""

import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import sharded

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
use_gpus = torch.cuda.is_available() and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
dist.init_process_group("cpu:gloo,cuda:nccl" if use_gpus else "gloo")  # each rank takes the GPU of its LOCAL_RANK

model = sharded.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)
inputs = tokenizer("The best way to split a model is", return_tensors="pt").to(model.device)
tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)  # every rank calls it, and gets the same

if dist.get_rank() == 0:
    whole = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(model.device)  # only to compare
    matches = torch.equal(tokens, whole.generate(**inputs, max_new_tokens=12, do_sample=False))
    print(sharded.describe(model), tokenizer.decode(tokens[0]), f"matches torch: {matches}", sep="\n")
dist.destroy_process_group()
