"""Small JSON values exchanged between ranks: to check arguments and intents, and to set up shared memory."""

import json
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sharded.comm.intent import Disagreement, Intent
from sharded.comm.transports.protocol import SLOT_BYTES, Transport
from sharded.errors import CollectiveError

_LENGTH_BYTES, _MAX_BYTES = 4, 64 << 20


def all_gather_json(transport: Transport, intent: Intent, value: Any = None) -> list[Any]:
    """Every rank's `value`, in rank order, if all have this intent.

    Torch's object collectives would need NumPy, and unpickle.
    """
    ranks = transport.global_ranks
    text = json.dumps(value).encode()
    message = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    slots = _gather(transport, intent, message, SLOT_BYTES)
    ends = [_LENGTH_BYTES + int.from_bytes(slot[:_LENGTH_BYTES], "little") for slot in slots]
    if max(ends) > _MAX_BYTES:
        raise CollectiveError(f"rank {ranks[ends.index(max(ends))]} sent a message that is corrupt or too long")
    if max(ends) > SLOT_BYTES:
        slots = _gather(transport, intent, message, max(ends))
    values = []
    for peer, slot, end in zip(ranks, slots, ends, strict=True):
        try:
            values.append(json.loads(slot[_LENGTH_BYTES:end]))
        except ValueError:
            raise CollectiveError(f"rank {peer} sent a corrupt message; is it in another collective?") from None
    return values


def _gather(transport: Transport, intent: Intent, message: bytes, size: int) -> list[bytearray]:
    joined = transport.gather_bytes(intent, message[:size].ljust(size, b"\0"))
    return [joined[rank * size : (rank + 1) * size] for rank in range(transport.size)]


def agree_on_sizes(
    transport: Transport,
    intent: Intent,
    outgoing: Sequence[Tensor | None],
    incoming: Sequence[Sequence[int] | None],
    like: Tensor,
) -> int:
    """Checks that each rank sends each other the bytes that it expects. Returns the most that any sends to any."""
    sent = [0 if piece is None else piece.numel() * like.itemsize for piece in outgoing]
    expected = [0 if shape is None else math.prod(shape) * like.itemsize for shape in incoming]
    sizes, ranks = all_gather_json(transport, intent, [sent, expected]), transport.global_ranks
    for sender, (sends, _) in enumerate(sizes):
        for receiver, (_, expects) in enumerate(sizes):
            if sends[receiver] != expects[sender]:
                sent_text = f"rank {ranks[sender]} sends {sends[receiver]} bytes to rank {ranks[receiver]}"
                text = f"ranks disagree: in {intent.text}, {sent_text}, which expects {expects[sender]}"
                raise Disagreement(CollectiveError(text))
    return max(max(sends) for sends, _ in sizes)
