"""Say how much memory each rank needs for a Hugging Face model, from its config alone."""

import argparse
from itertools import groupby

from sharded.cli import options
from sharded.cli.ranks import count_of_ranks
from sharded.models.generation import context_length, is_adapter, read_config
from sharded.models.sizing import Sizer, Sizes, dtype_for

MAX_RANKS = 256  # planning takes time in proportion to them
MAX_CONTEXT = 2**24
_CONTEXT = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("model", nargs="?", type=options.name_or_folder, help="a name on the hub, a folder, or a config.json")
    add("--model", dest="named", metavar="MODEL", type=options.name_or_folder, help="the same, as generate takes it")
    add = parser.add_argument
    add("--ranks", type=options.count, help="how many share the model (2, or with --memory the fewest that fit)")
    add("--memory", type=options.memory, help="of each rank, such as 24GB or 24GiB; a bare G means GiB")
    add(
        "--context", type=options.tokens, help=f"tokens in each sequence, such as 8k ({_CONTEXT}, or the model's limit)"
    )
    add("--batch", type=options.count, default=1, help="sequences in the cache (%(default)s)")
    add("--train", action="store_true", help="hold --memory against training, and not against generating")
    options.add_loading_arguments(parser, dtype="auto")
    parser.epilog = (
        f"Limits: {MAX_RANKS} ranks, and a context of {MAX_CONTEXT:,} tokens. "
        "Exits with 1 if the model doesn't fit, and with 2 for input that is unusable or exceeds a limit."
    )


def run(args: argparse.Namespace) -> int:
    if args.ranks and args.ranks > MAX_RANKS:
        raise ValueError(f"--ranks is {args.ranks:,}, but the limit is {MAX_RANKS}")
    if args.context and args.context > MAX_CONTEXT:
        raise ValueError(f"--context is {args.context:,}, but the limit is {MAX_CONTEXT:,}")
    name = args.model or args.named
    if is_adapter(name):
        raise ValueError(f"{name} is an adapter's folder; give the base model that its adapter_config.json names")
    config = read_config(name, revision=args.revision, trust_remote_code=args.trust_remote_code)
    dtype, longest = dtype_for(config, args.dtype), context_length(config)
    context = min(_CONTEXT, longest) if args.context is None else args.context
    sizer = Sizer(config, dtype, context, args.batch, args.trust_remote_code)
    ranks = args.ranks or (sizer.fewest_ranks(args.memory, args.train, MAX_RANKS) if args.memory else 2)
    sizes = sizer.sizes_on(ranks or 2)
    verdict, fits = _verdict(args, sizes, is_found=bool(ranks)) if args.memory else ("", True)

    stored = str(dtype).removeprefix("torch.") + (" with packed weights" if sizes.is_packed else "")
    print(f"{name} in {stored} on {count_of_ranks(ranks or 2)}, in bytes on each:\n")
    print(_table(sizes), end="\n\n")
    if sizes.cache is None:
        print(f"The cache's size is unknown: {sizes.why_cache_is_unknown}.")
    else:
        excess = f", though the model reads at most {longest:,}" if context > longest else ""
        cached = f"a batch of {args.batch:,} with {context:,} tokens{excess}"
        print(f"Generating counts the weights, and the cache for {cached}.")
    if sizes.is_packed:
        print("Training counts the weights alone: they stay packed and frozen, and only adapters train.")
    else:
        print("Training counts the weights, their gradients and AdamW's two moments, all in the weights' dtype.")
    print("Leave room for what is not counted: activations, a cache's spare places, buffers and the process itself.")
    if verdict:
        print(f"\n{verdict}")
    return 0 if fits else 1


def _verdict(args: argparse.Namespace, sizes: Sizes, is_found: bool) -> tuple[str, bool]:
    needed = sizes.needed(args.train)
    task, limit, most = "Training" if args.train else "Generating", _text(args.memory), max(needed.by_rank)
    if not is_found:
        return f"{task} fits on no number of ranks up to {MAX_RANKS}, with {limit} each.", False
    where = f"{count_of_ranks(needed.ranks)} with {limit} each"
    if most > args.memory:
        return f"{task} doesn't fit on {where}: the busiest needs {_text(most)}.", False
    fewest = "" if args.ranks or needed.ranks == 1 else ", and on no fewer"
    return f"{task} fits on {where}{fewest}. That leaves {_text(args.memory - most)}.", True


def _text(size: int) -> str:
    for unit, shift in ("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if size >> shift:
            return f"{size / (1 << shift):.2f} {unit}"
    return f"{size} bytes"


def _table(sizes: Sizes) -> str:
    """Neighbours that hold the same share a row."""
    columns = {"weights": sizes.weights.by_rank}
    if sizes.cache is not None:
        columns |= {"cache": sizes.cache.by_rank, "generating": sizes.needed(trains=False).by_rank}
    columns["training"] = sizes.training.by_rank
    rows = [["", *columns]]
    for held, alike in groupby(range(sizes.weights.ranks), lambda rank: [each[rank] for each in columns.values()]):
        first, *others = alike
        rows.append([f"ranks {first}-{others[-1]}" if others else f"rank {first}", *(f"{each:,}" for each in held)])
    rows.append(["most", *(_text(max(each)) for each in columns.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for label, *cells in rows)
