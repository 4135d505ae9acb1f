"""Make an image with a stock diffusers pipeline, of whose transformer each rank loads only its slices.

Run with: torchrun --nproc-per-node 2 examples/diffusers_pipeline.py [pipeline [prompt]]
Without a name, it builds a tiny DiT with random weights. With one, such as facebook/DiT-XL-2-256, it writes image.png.
"""

import os
import sys
import tempfile

import diffusers
import numpy as np
import torch
import torch.distributed as dist

import sharded


def save_tiny_pipeline(folder: str) -> str:
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8, "out_channels": 8}
    transformer = diffusers.DiTTransformer2DModel(**sizes)
    diffusers.DiTPipeline(transformer, diffusers.AutoencoderKL(), diffusers.DDIMScheduler()).save_pretrained(folder)
    return folder


def draw(pipeline: diffusers.DiffusionPipeline) -> np.ndarray:
    prompt = sys.argv[2] if len(sys.argv) > 2 else [207]  # DiT takes ImageNet's classes, and this is a dog
    generator = torch.Generator().manual_seed(0)  # all ranks must start from the same noise, or they all raise
    pipeline.set_progress_bar_config(disable=dist.get_rank() > 0)
    return pipeline(prompt, num_inference_steps=20 if sys.argv[1:] else 3, generator=generator, output_type="np").images


use_gpus = torch.cuda.is_available() and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
dist.init_process_group("cpu:gloo,cuda:nccl" if use_gpus else "gloo")  # each rank takes the GPU of its LOCAL_RANK

with tempfile.TemporaryDirectory() as scratch:
    name = sys.argv[1] if len(sys.argv) > 1 else save_tiny_pipeline(scratch)
    transformer = sharded.from_pretrained(name, subfolder="transformer")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(name, transformer=transformer).to(transformer.device)
    images = draw(pipeline)  # every rank calls it, and gets the same

    if dist.get_rank() == 0:
        print(sharded.describe(transformer))
        if len(sys.argv) > 1:
            pipeline.numpy_to_pil(images)[0].save("image.png")
        else:
            whole = diffusers.DiffusionPipeline.from_pretrained(name).to(transformer.device)  # only to compare
            print(f"matches torch: {np.allclose(images, draw(whole), atol=1e-4)}")
dist.destroy_process_group()
