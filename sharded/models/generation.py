"""Text generation with a Hugging Face model: what `sharded generate` needs from transformers."""

import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded.models.files.diffusers_loading import is_for_diffusers
from sharded.models.files.pretrained import from_pretrained, import_transformers
from sharded.models.quantised.formats import method_of, stored_settings

_ADAPTER_CONFIG = "adapter_config.json"
_CAN_UNPACK = {"compressed-tensors": "CompressedTensorsConfig", "fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


class Prompt(NamedTuple):
    tokenizer: Any
    inputs: Any
    room: int  # for new tokens in the model's context


@dataclass(frozen=True)
class Request:
    model: str
    adapter: str | None
    hub_options: dict[str, Any]  # as in `read_config`
    dtype: str
    prompt: str
    system: str | None
    max_new_tokens: int
    decoding: dict[str, Any]  # options of `generate`
    seed: int

    def read_prompt(self) -> Prompt:
        return read_prompt(self.model, self.prompt, self.system, self.adapter, **self.hub_options)


def read_config(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    if revision and os.path.exists(name):  # transformers would ignore it
        raise ValueError(f"{name} is on this machine, and only a model on the hub has a revision")
    if is_for_diffusers(name.removesuffix("config.json") or ".", None, {"revision": revision}):
        raise ValueError(
            f"{name} is for diffusers, and this command takes only transformers' models; "
            "load it with sharded.from_pretrained, and see sharded.describe for each rank's bytes"
        )
    what = f"the model {name!r}; check its name{', its revision' if revision else ''} and the network"
    load = _quiet_transformers().AutoConfig.from_pretrained
    return _load(load, name, what, revision=revision, trust_remote_code=trust_remote_code)


def read_prompt(name: str, text: str, system: str | None = None, adapter: str | None = None, **hub: Any) -> Prompt:
    """Raises unless the model exists, continues texts, and can take this one. It needs no ranks and no weights."""
    _check_utf8(text, "prompt")
    _check_utf8(system or "", "system prompt")
    hub = {"trust_remote_code": False} | hub  # with None, transformers would ask on stdin
    transformers, config = _quiet_transformers(), read_config(name, **hub)
    is_remote = hub["trust_remote_code"] and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not (is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING) or config.is_encoder_decoder:
        raise ValueError(f"{name} is a {config.model_type} model, but this command needs a causal language model")
    if adapter and _has_tokenizer(adapter):  # training may have added tokens, or a chat template
        name, hub = adapter, hub | {"revision": None, "config": config}
    tokenizer = _load(transformers.AutoTokenizer.from_pretrained, name, f"the tokenizer of {name!r}", **hub)
    inputs = _encode(tokenizer, text, system)
    length = inputs["input_ids"].shape[1]
    if length == 0:
        raise ValueError(f"{name} has no tokenizer that can read the prompt" if text.strip() else "the prompt is empty")
    context = context_length(config)
    if length > context:
        raise ValueError(f"the prompt has {length:,} tokens, but the limit is the model's context of {context:,}")
    return Prompt(tokenizer, inputs, context - length + 1)  # the last new token is never read


def _check_utf8(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Python keeps an argument's bad bytes as surrogates
        raise ValueError(
            f"the {what} is not UTF-8 at character {error.start + 1}; convert it, as with iconv -f latin1 -t utf-8"
        ) from None


def _load(load: Callable[..., Any], name: str, what: str, **options: Any) -> Any:
    try:
        return load(name, **options)
    except ImportError:
        raise
    except Exception as error:  # the hub's client has error types of its own
        if "trust_remote_code" in str(error):
            raise ValueError(f"{name} comes with Python code; if you trust it, pass --trust-remote-code") from None
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise OSError(f"can't load {what}. {reason}") from None


def is_adapter(folder: str) -> bool:
    return os.path.isfile(Path(folder, _ADAPTER_CONFIG)) and not os.path.isfile(Path(folder, "config.json"))


def base_of(adapter: str) -> tuple[str | None, str | None]:
    """The name and revision of the model that an adapter was trained on. It raises unless the adapter can be used."""
    if os.path.isdir(adapter):  # PEFT would look for what is missing on the hub
        for pattern in _ADAPTER_CONFIG, "adapter_model.*":
            if not any(Path(adapter).glob(pattern)):
                raise ValueError(f"{adapter} is not an adapter's folder: it has no {pattern}")
    config = _load(_import_peft().PeftConfig.from_pretrained, adapter, f"the adapter {adapter!r}")
    if config.task_type not in (None, "CAUSAL_LM"):
        raise ValueError(f"the adapter {adapter} is for {config.task_type}, but this command needs one for CAUSAL_LM")
    return config.base_model_name_or_path, config.revision


def _import_peft() -> Any:
    _quiet_transformers()
    try:
        import peft
    except ImportError as error:
        raise ImportError("an adapter needs PEFT: install torch-sharded with its lora extra") from error
    return peft


def _has_tokenizer(adapter: str) -> bool:
    find = import_transformers().utils.cached_file
    return bool(find(adapter, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False))


def _with_adapter(model: Any, adapter: str, tokenizer: Any) -> Any:
    """As PEFT's `AutoPeftModel` does it, but on any base."""
    if _has_tokenizer(adapter) and len(tokenizer) > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(len(tokenizer))
    try:
        return _import_peft().PeftModel.from_pretrained(model, adapter, strict_adapter_check="error")
    except RuntimeError as error:
        raise ValueError(f"the adapter {adapter} doesn't fit {model.name_or_path}: {error}") from None


def context_length(config: Any) -> int:
    """The most tokens that the model reads. Recurrent models, and some with ALiBi, have no limit."""
    config = config.get_text_config()
    lengths = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len", "max_target_positions"))
    length = next((each for each in lengths if each and each > 0), sys.maxsize)
    rope = getattr(config, "rope_parameters", None) or {}
    if not rope.get("factor") or rope.get("rope_type") == "llama3":
        return length
    # Users who stretch the rotary positions often leave the stated length as it was.
    return max(length, int(rope["factor"] * rope.get("original_max_position_embeddings", length)))


class Generation:
    """A prompt, and a model to answer it. By default that is split over the default group, and every rank makes one."""

    def __init__(self, request: Request, device: torch.device, load: Callable[..., Any] = from_pretrained) -> None:
        self._request = request
        self._tokenizer, inputs, self.room = request.read_prompt()
        self._inputs = inputs.to(device)
        self.prompt_length: int = self._inputs["input_ids"].shape[1]
        self.model = self._load(load)
        temperature = request.decoding.get("temperature", self.model.generation_config.temperature)
        self.samples: bool = request.decoding["do_sample"] and temperature != 0
        self._options = request.decoding | {
            "do_sample": self.samples,
            "max_new_tokens": min(request.max_new_tokens, self.room),
            # The model's generation config may ask for more than one reply's tokens.
            "num_beams": 1,
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
        }

    def _load(self, load: Callable[..., Any]) -> Any:
        request = self._request
        model, info = load(request.model, dtype=request.dtype, output_loading_info=True, **request.hub_options)
        if missing := sorted(info["missing_keys"]):  # transformers has made them up
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise ValueError(f"{request.model} lacks the weight {missing[0]}{others}")
        return _with_adapter(model, request.adapter, self._tokenizer) if request.adapter else model

    def compile(self) -> None:
        """Compiles by running one decode step, with a cache as long as the reply's."""

        def has_two_tokens(ids: Tensor, scores: Any, **options: Any) -> Tensor:
            return ids.new_full([len(ids)], ids.shape[1] >= self.prompt_length + 2, dtype=torch.bool)

        self._options |= compiled_decoding()
        self._generate(stopping_criteria=[has_two_tokens])

    def reply(self, prints: bool = False) -> list[int]:
        """Returns the tokens of the reply, and can print their text as they come."""
        streamer = import_transformers().TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        return self._generate(streamer=streamer if prints else None)

    def _generate(self, **options: Any) -> list[int]:
        torch.manual_seed(self._request.seed)
        with torch.inference_mode():
            ids = self.model.generate(**self._inputs, **self._options, **options)
        return ids[0, self.prompt_length :].tolist()


def reference_reply(request: Request, device: torch.device) -> list[int]:
    """The plain model's tokens. No process group may be up, or compressed-tensors would wait for the other ranks."""
    options = _unpacking(read_config(request.model, **request.hub_options))
    load = partial(import_transformers().AutoModelForCausalLM.from_pretrained, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        try:
            generation = Generation(request, device, load)
        except RuntimeError as error:
            raise ValueError(f"can't check, as transformers alone can't load {request.model}: {error}") from None
    generation.model.to(device)
    return generation.reply()


def _unpacking(config: Any) -> dict[str, Any]:
    """The options with which transformers loads packed weights as floats. Like us, it then rounds no activations."""
    settings = stored_settings(config)
    if not settings or method_of(settings) not in _CAN_UNPACK:
        return {}
    kind = getattr(import_transformers(), _CAN_UNPACK[method_of(settings)])
    is_older = "dequantize" not in inspect.signature(kind).parameters
    return {"quantization_config": kind(run_compressed=False) if is_older else kind(dequantize=True)}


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


def _encode(tokenizer: Any, prompt: str, system: str | None) -> Any:
    """The model's inputs. The prompt becomes a chat message if the tokenizer has a template for that."""
    if system is not None:
        _check_takes_system_prompt(tokenizer)
    if tokenizer.chat_template:
        chat = _chat(prompt, system)
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)


def _chat(prompt: str, system: str | None) -> list[dict[str, str]]:
    messages = {"system": system, "user": prompt}
    return [{"role": role, "content": text} for role, text in messages.items() if text is not None]


def _check_takes_system_prompt(tokenizer: Any) -> None:
    cure = "put its text in the prompt"
    if not tokenizer.chat_template:
        raise ValueError(f"a system prompt needs a chat template, which this model lacks; {cure}")
    try:
        texts = {tokenizer.apply_chat_template(_chat("prompt", system), tokenize=False) for system in "ab"}
    except Exception as error:  # a template raises Jinja's errors
        raise ValueError(f"this model's chat template refuses a system prompt ({error}); {cure}") from None
    if len(texts) == 1:
        raise ValueError(f"this model's chat template drops a system prompt; {cure}")
