"""Greedy text generation with a Hugging Face model: what `sharded generate` needs from transformers."""

import logging
import sys
from typing import Any

import torch
from torch import Tensor

from sharded.comm import group_of
from sharded.models.files.pretrained import from_pretrained, import_transformers


def check_model(name: str) -> None:
    """Raises if the model can't be found, or doesn't continue a text. It needs no ranks, and reads no weights."""
    try:
        config = _quiet_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    except ImportError:
        raise
    except Exception as error:  # the hub's client has error types of its own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise OSError(f"can't load the model {name!r}; check its name and the network. {reason}") from None
    if type(config) not in import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ValueError(f"{name} is a {config.model_type} model, but this command needs a causal language model")


class Generation:
    """A prompt, and a model that is split over the default group to answer it. Every rank must make one."""

    def __init__(self, name: str, prompt: str, dtype: str, max_new_tokens: int) -> None:
        self._name = name
        self._dtype = dtype
        self._max_new_tokens = max_new_tokens
        transformers = _quiet_transformers()
        group = group_of(None)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._inputs = _encode(tokenizer, prompt).to(group.default_device)
        self.prompt_length: int = self._inputs["input_ids"].shape[1]
        self.model, info = from_pretrained(name, dtype=dtype, output_loading_info=True)
        if missing := sorted(info["missing_keys"]):  # transformers has made them up
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise ValueError(f"{name} lacks the weight {missing[0]}{others}")
        self._streamer = None
        if group.rank == 0:
            self._streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    def stream_reply(self) -> Tensor:
        """Returns the tokens of the reply. Rank 0 prints their text as they come."""
        return self._greedy_reply(self.model, self._streamer)

    def reference_reply(self, device: torch.device) -> Tensor:
        """Loads the whole model on this rank alone, and returns the tokens of its reply."""
        model = import_transformers().AutoModelForCausalLM.from_pretrained(self._name, dtype=self._dtype)
        return self._greedy_reply(model.to(device), streamer=None)

    def _greedy_reply(self, model: Any, streamer: Any) -> Tensor:
        with torch.inference_mode():
            ids = model.generate(
                **self._inputs, max_new_tokens=self._max_new_tokens, do_sample=False, num_beams=1, streamer=streamer
            )
        return ids[0, self.prompt_length :]


def _quiet_transformers() -> Any:
    # Transformers imports torchao if it is installed, which then complains of kernels that nobody asked for.
    for name in "torchao", "torch.utils._pytree":
        logging.getLogger(name).setLevel(logging.ERROR)
    transformers = import_transformers()
    import huggingface_hub

    # Their warnings would repeat on every rank, and for each retry of a download.
    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def _encode(tokenizer: Any, prompt: str) -> Any:
    """The model's inputs. The prompt becomes a chat message if the tokenizer has a template for that."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if inputs["input_ids"].numel() == 0:
        raise ValueError("the prompt is empty")
    return inputs
