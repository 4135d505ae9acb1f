"""Chat with a model that is split over 2 ranks. The parent process reads each line, and prints the reply as it comes.

Run with: python examples/chat.py
"""

import sys
from functools import cache

import torch
from transformers import AutoTokenizer, TextStreamer

import sharded

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache  # so each rank loads its slices once
def load():
    return sharded.from_pretrained(NAME, dtype=torch.float32)


def reply(ids):
    model = load()
    yield from sharded.stream(model, ids.to(model.device), max_new_tokens=200)


if __name__ == "__main__":
    tokenizer, chat = AutoTokenizer.from_pretrained(NAME), []
    with sharded.Pool(2) as pool:
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
        for line in sys.stdin:
            chat.append({"role": "user", "content": line.strip()})
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            printer, tokens = TextStreamer(tokenizer, skip_special_tokens=True), []
            for token in pool.stream(reply, prompt["input_ids"]):  # leaving this loop would cancel the request
                printer.put(token)
                tokens.append(token.item())
            printer.end()
            chat.append({"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)})
