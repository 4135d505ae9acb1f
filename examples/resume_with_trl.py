"""Fine-tune a split model with TRL on 2 ranks, stop, and resume on 3.

Run with: python examples/resume_with_trl.py
It needs the extras `lora` and `train`. Only the line that loads the model differs from a plain TRL script.
"""

import tempfile

import peft
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

import sharded

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TERMS = {
    "shard": "one rank's part of a tensor",
    "rank": "one process of a group",
    "mesh": "a grid of ranks",
    "replica": "one copy of a split model",
}


class StopHalfway(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == state.max_steps // 2:
            control.should_save = control.should_training_stop = True


def train(load, folder, callbacks=(), resume=False):
    model = load(NAME, dtype=torch.float32)
    data = Dataset.from_list([{"prompt": f"A {term} is", "completion": f" {text}."} for term, text in TERMS.items()])
    settings = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 1e-3, "logging_steps": 1}
    arguments = SFTConfig(folder, **settings, bf16=False, gradient_checkpointing=False)
    torch.manual_seed(0)  # for the adapter's first values
    adapter = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
    trainer = SFTTrainer(model, arguments, train_dataset=data, peft_config=adapter, callbacks=list(callbacks))
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sharded.spawn(train, 2, sharded.from_pretrained, folder, [StopHalfway()])
        losses = sharded.spawn(train, 3, sharded.from_pretrained, folder, [], True)[0]
    with tempfile.TemporaryDirectory() as folder:
        expected = train(AutoModelForCausalLM.from_pretrained, folder)
    matches = torch.allclose(torch.tensor(losses), torch.tensor(expected), atol=1e-3)
    print(f"losses {[round(each, 3) for each in losses]}; matches torch: {matches}")
