"""Runs one of PEFT's `AutoPeftModel` classes, and loads the base model that it asks for into shards."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from sharded import features
from sharded.comm import Group
from sharded.comm.failing import telling_others
from sharded.features import Feature
from sharded.models.files.patch_points import PatchPoint

LOAD_BASE = PatchPoint()


def is_auto_peft_class(auto_class: Any) -> bool:
    return any(each.__module__ == "peft.auto" for each in getattr(auto_class, "__mro__", ()))


def load_with_adapter(
    name: str, auto_class: Any, options: dict[str, Any], load: Callable[..., tuple[Any, dict]], group: Group
) -> tuple[Any, dict]:
    """Returns PEFT's model and the base's loading info. `load` takes a name, a class and options."""
    infos: list[dict] = []

    def load_base(original: Callable[..., Any], kind: Any, base: Any, /, **kwargs: Any) -> Any:
        loader = SimpleNamespace(from_pretrained=partial(original, kind))
        with LOAD_BASE.through(None):  # a model may load others as its parts
            model, info = load(base, loader, kwargs)
        infos.append(info)
        return model

    options = options | {"trust_remote_code": bool(options.get("trust_remote_code"))}  # or each rank would ask on stdin
    with telling_others(group.connection, is_patient=True), LOAD_BASE.through(load_base):
        features.require(Feature.ADAPTERS)
        features.require(Feature.LOADING_ADAPTERS)
        model = auto_class.from_pretrained(name, **options)
        if not infos:
            raise ValueError(f"the base of {name} is no transformers model; load it with PEFT, and call parallelize")
        group.agree_on("from_pretrained", {"step": "end"})
    return model, infos[0]
