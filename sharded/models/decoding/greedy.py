"""Spares greedy decoding the gathering of the logits. Each rank sends only its best token and that one's score."""

from typing import Any

import torch
from torch import Tensor, nn

from sharded import compat
from sharded.models import context
from sharded.models.decoding.joint import generation_of
from sharded.models.decoding.model_state import has_users_hook, is_of_a_library
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of, local_of


class Logits:
    """How the decode steps of one request give their logits. All ranks must set `stay_split` alike."""

    def __init__(self, model: Any, config: Any, processors: Any) -> None:
        wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        has_processors = not all(hasattr(each, "leaves_scores_unchanged") for each in processors)
        self._model = model
        self._head = None if config.do_sample or wants_scores or has_processors else model.get_output_embeddings()
        self.stay_split = self.may_stay_split()

    def may_stay_split(self) -> bool:
        """Only if no code of the user's could see them."""
        if self._head is None:
            return False
        model, tables = self._model, compat.global_forward_hook_tables()
        tables += compat.forward_hook_tables(model) + compat.forward_hook_tables(self._head)
        functions = type(model).forward, model.forward, model._update_model_kwargs_for_generation
        is_stock = type(model).__call__ is nn.Module.__call__ and all(map(is_of_a_library, functions))
        return is_stock and not has_users_hook(tables)

    def call_model(self, **arguments: Any) -> Any:
        with context.changed(keep_logits_split=(self._model, self._head) if self.stay_split else ()):
            return self._model(**arguments)

    def made_whole(self, output: Any) -> Any:
        if self.stay_split and type(output.logits) is ShardedTensor:
            output.logits = _only_the_best(output.logits)
            if generation := generation_of(self._model):
                generation.has_equal_scores = True
        return output


def _only_the_best(logits: ShardedTensor) -> Tensor:
    """Whole logits with the same `argmax`. All but each rank's largest are -inf."""
    form, last = form_of(logits), logits.ndim - 1
    group, layout = form.group, form.layout
    is_by_token = list(layout.split_dims) == [last] and not layout.pending and layout.grid == group.grid
    spans = layout.splits[last].spans if is_by_token and group.size > 1 else ()  # type: ignore[union-attr]
    if not spans or any(start == stop for start, stop in spans):
        return logits.full_tensor()
    local = local_of(logits)
    best, index = local.max(-1, keepdim=True)
    pairs = torch.stack([best.double(), index.add_(spans[group.rank][0])])
    scores, tokens = group.all_gather(pairs, last + 1, tuple((rank, rank + 1) for rank in range(group.size)), "argmax")
    return local.new_full(logits.shape, -torch.inf).scatter_(-1, tokens.long(), scores.to(local.dtype))
