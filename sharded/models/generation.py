"""Greedy text generation with a Hugging Face model: what `sharded generate` needs from transformers."""

import logging
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded.comm import group_of
from sharded.models.files.pretrained import from_pretrained, import_transformers


class Prompt(NamedTuple):
    tokenizer: Any
    inputs: Any
    room: int  # for new tokens in the model's context


def read_prompt(name: str, text: str) -> Prompt:
    """Raises unless the model exists, continues texts, and can take this one. It needs no ranks and no weights."""
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Python keeps an argument's bad bytes as surrogates
        raise ValueError(
            f"the prompt is not UTF-8 at character {error.start + 1}; convert it, as with iconv -f latin1 -t utf-8"
        ) from None
    transformers = _quiet_transformers()
    config = _load(transformers.AutoConfig, name, f"the model {name!r}; check its name and the network")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ValueError(f"{name} is a {config.model_type} model, but this command needs a causal language model")
    tokenizer = _load(transformers.AutoTokenizer, name, f"the tokenizer of {name!r}")
    inputs = _encode(tokenizer, text)
    length = inputs["input_ids"].shape[1]
    if length == 0:
        raise ValueError(f"{name} has no tokenizer that can read the prompt" if text.strip() else "the prompt is empty")
    context = _context_length(config.get_text_config())
    if length > context:
        raise ValueError(f"the prompt has {length:,} tokens, but the limit is the model's context of {context:,}")
    return Prompt(tokenizer, inputs, context - length + 1)  # the last new token is never read


def _load(auto_class: Any, name: str, what: str) -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False)
    except ImportError:
        raise
    except Exception as error:  # the hub's client has error types of its own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise OSError(f"can't load {what}. {reason}") from None


def _context_length(config: Any) -> int:
    """The most tokens that the model reads. Recurrent models, and some with ALiBi, have no limit."""
    lengths = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len", "max_target_positions"))
    length = next((each for each in lengths if each and each > 0), sys.maxsize)
    rope = getattr(config, "rope_parameters", None) or {}
    if not rope.get("factor") or rope.get("rope_type") == "llama3":
        return length
    # Users who stretch the rotary positions often leave the stated length as it was.
    return max(length, int(rope["factor"] * rope.get("original_max_position_embeddings", length)))


class Generation:
    """A prompt, and a model that is split over the default group to answer it. Every rank must make one."""

    def __init__(self, name: str, prompt: str, dtype: str, max_new_tokens: int, compiles: bool = False) -> None:
        self._name = name
        self._dtype = dtype
        transformers = _quiet_transformers()
        group = group_of(None)
        tokenizer, inputs, self.room = read_prompt(name, prompt)
        self._max_new_tokens = min(max_new_tokens, self.room)
        self._inputs = inputs.to(group.default_device)
        self.prompt_length: int = self._inputs["input_ids"].shape[1]
        self.model, info = from_pretrained(name, dtype=dtype, output_loading_info=True)
        if missing := sorted(info["missing_keys"]):  # transformers has made them up
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise ValueError(f"{name} lacks the weight {missing[0]}{others}")
        self._options = compiled_decoding() if compiles else {}
        self._streamer = None
        if group.rank == 0:
            self._streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    def compile(self) -> None:
        """Runs one decode step, with a cache as long as the reply's."""

        def has_two_tokens(ids: Tensor, scores: Any, **options: Any) -> Tensor:
            return ids.new_full([len(ids)], ids.shape[1] >= self.prompt_length + 2, dtype=torch.bool)

        self._greedy_reply(self.model, stopping_criteria=[has_two_tokens], **self._options)

    def stream_reply(self) -> Tensor:
        """Returns the tokens of the reply. Rank 0 prints their text as they come."""
        return self._greedy_reply(self.model, streamer=self._streamer, **self._options)

    def reference_reply(self, device: torch.device) -> Tensor:
        """Loads the whole model on this rank alone, and returns the tokens of its reply."""
        model = import_transformers().AutoModelForCausalLM.from_pretrained(self._name, dtype=self._dtype)
        return self._greedy_reply(model.to(device))

    def _greedy_reply(self, model: Any, **options: Any) -> Tensor:
        with torch.inference_mode():
            ids = model.generate(
                **self._inputs, max_new_tokens=self._max_new_tokens, do_sample=False, num_beams=1, **options
            )
        return ids[0, self.prompt_length :]


def compiled_decoding(**settings: Any) -> dict[str, Any]:
    """The options with which `generate` compiles its decode step on any device. `settings` are `torch.compile`'s."""
    config = import_transformers().CompileConfig(**settings)
    config._compile_all_devices = True  # without it, transformers compiles only for GPUs
    return {"cache_implementation": "static", "compile_config": config}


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
    return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
