"""Pools in a real IPython kernel, and in Python's own REPL."""

import subprocess
import sys
from textwrap import dedent

import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from tests.commands import ROOT, python


class CellError(Exception):
    pass


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs code in a kernel that has a `pool` of 2 ranks."""
    manager = KernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # so that the kernel is this Python
        transport="ipc",
        ip=str(tmp_path_factory.mktemp("kernel") / "k"),
    )
    manager.start_kernel(cwd=ROOT)
    client = manager.client()
    client.start_channels()

    def run(code):
        reply = client.execute_interactive(dedent(code), timeout=120, output_hook=lambda message: None)["content"]
        if reply["status"] != "ok":
            raise CellError("\n".join(reply["traceback"]))

    try:
        client.wait_for_ready(60)
        run("%colors nocolor\nimport sharded, torch, torch.distributed as dist\npool = sharded.Pool(2, device='cpu')")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_model_stays_loaded_between_cells(cell):
    cell("""
        from dataclasses import dataclass
        from torch import nn

        @dataclass
        class Sizes:
            hidden: int = 7

        class Mlp(nn.Module):
            def __init__(self, sizes):
                super().__init__()
                torch.manual_seed(0)
                self.up, self.down = nn.Linear(4, sizes.hidden), nn.Linear(sizes.hidden, 4)

            def forward(self, x):
                return self.down(activation(self.up(x)))

        def activation(x):
            return x.relu()

        def load(sizes):
            global model
            model = sharded.parallelize(Mlp(sizes), {"up": "column", "down": "row"})
            return id(model), sizes

        loaded = pool.run(load, Sizes())
        assert loaded[0][1] == Sizes() and type(loaded[1][1]) is Sizes
    """)
    cell("""
        model, x = Mlp(Sizes()), torch.randn(3, 4)  # the notebook's own model is another

        @torch.no_grad()
        def predict():
            assert type(model.up.weight) is sharded.ShardedTensor
            return id(model), model(x)

        def check():
            for (before, _), (now, y) in zip(loaded, pool.run(predict)):
                assert before == now
                torch.testing.assert_close(y, model(x))

        check()
    """)
    cell("activation = torch.tanh\nx.mul_(2)\ncheck()")  # edits reach the ranks


@pytest.mark.slow
def test_a_generator_that_was_typed_in_streams(cell):
    cell("""
        stride = 2

        def count():
            global made
            for made in range(0, 100, stride):
                yield made

        for number in pool.stream(count):
            if number == 4:
                break
        assert pool.run(lambda: made) == [4, 4]
    """)
    cell("stride = 40\nassert list(pool.stream(count)) == [0, 40, 80]")


@pytest.mark.slow
def test_ranks_keep_what_they_store_until_the_notebook_changes_it(cell):
    cell("""
        import functools
        seen = []

        @functools.cache
        def load_once():
            seen.append(dist.get_rank())

        def visit():
            load_once()
            seen.append("visit")
            return seen

        pool.run(visit)
        assert pool.run(visit) == [[0, "visit", "visit"], [1, "visit", "visit"]] and seen == []
    """)
    cell("seen = []\nassert pool.run(visit) == [['visit']] * 2")


def test_closures_lambdas_and_submodules(cell):
    cell("""
        import wsgiref.util

        def make(base):
            def power(n, *, start=1):
                return base * power(n - 1) if n else start
            return power

        assert pool.run(make(2), 5) == [32, 32]
        assert pool.run(lambda: [wsgiref.util.is_hop_by_hop(name) for name in ["te"]]) == [[True]] * 2
    """)


def test_closures_still_share_their_variables(cell):
    cell("""
        def make_counter():
            count = 0

            def increment():
                nonlocal count
                count += 1

            return increment, lambda: count

        increment, current = make_counter()
        pool.run(lambda: (increment(), current()))
        assert pool.run(lambda: (increment(), current())[1]) == [2, 2] and current() == 0
    """)


def test_a_librarys_closure_uses_that_librarys_globals_on_the_rank(cell, tmp_path):
    (tmp_path / "tally.py").write_text("calls = []\ndef counter():\n    return lambda: calls.append(1)\n")
    cell(f"""
        import sys
        sys.path.append({str(tmp_path)!r})
        pool.run(lambda: sys.path.append({str(tmp_path)!r}))
        import tally

        pool.run(tally.counter())
        pool.run(tally.counter())
        assert pool.run(lambda: tally.calls) == [[1, 1]] * 2 and tally.calls == []
    """)


def test_modules_of_a_class_of_their_own_are_imported(cell):
    cell("""
        from torch.backends import cudnn
        assert pool.run(lambda: cudnn is torch.backends.cudnn) == [True, True]
    """)


def test_a_cache_on_the_ranks_outlives_calls_in_the_notebook(cell):
    cell("""
        import functools

        @functools.lru_cache(maxsize=3)
        def build(kind):
            return [each for each in range(3) if kind in {"a", "b", "kind"}]

        def hits():
            build("a")
            return build.cache_info().hits, build.cache_info().maxsize

        assert pool.run(hits) == [(0, 3)] * 2
        for number in range(100):  # enough for Python to specialise its bytecode
            build(number)
        assert pool.run(hits) == [(1, 3)] * 2
    """)


def test_ranks_have_one_namespace(cell):
    cell("""
        def store():
            globals()["by_name"] = 1
            global by_statement
            by_statement = 2

        def forget():
            global by_statement
            del by_statement

        offset = 4

        def in_a_class_body():
            class Local:
                value = offset
            return Local.value

        pool.run(store)
        assert pool.run(lambda: by_name + by_statement) == [3, 3]
        pool.run(forget)
        assert pool.run(lambda: "by_statement" in globals()) == [False, False]
        assert pool.run(in_a_class_body) == [4, 4]
    """)


def test_functions_keep_their_attributes_and_classes_their_state(cell):
    cell("""
        import enum

        class Colour(enum.Enum):
            RED = 1

        class Registry:
            entries = []

        def register(colour: Colour = Colour.RED, *, times=2):
            "Its docstring."
            Registry.entries.append(colour)
            return colour, times, register.tag, register.__doc__, list(register.__annotations__)

        register.tag = "tag"
        assert pool.run(register) == [(Colour.RED, 2, "tag", "Its docstring.", ["colour"])] * 2
        assert pool.run(lambda: len(Registry.entries)) == [1, 1]
    """)


def test_errors_show_the_cells_source_and_lose_nothing(cell):
    with pytest.raises(CellError, match=r'(?s)rank 1 raised.*raise Odd\("no"\).*Odd: no'):
        cell("""
            class Odd(Exception):
                pass

            def fail():
                if dist.get_rank():
                    raise Odd("no")

            pool.run(fail)
        """)
    with pytest.raises(CellError, match="the global 'lock', which the function uses: cannot pickle"):
        cell("import threading\nlock = threading.Lock()\npool.run(lambda: lock.locked())")
    with pytest.raises(CellError, match="invalid literal"):
        cell("""
            class Unloadable:
                def __reduce__(self):
                    return int, ("x",)

            fine, broken = 5, Unloadable()
            pool.run(lambda: (fine, broken))
        """)
    cell("assert pool.run(lambda: fine) == [5, 5]")


@pytest.mark.slow
def test_the_repl_sends_functions_and_classes():
    typed = """
        import sharded, torch
        def load():
            global x
            x = sharded.shard_tensor(torch.arange(4), sharded.ChunkShardingSpec(0, [0]))

        pool = sharded.Pool(1, device='cpu')
        _ = pool.run(load)
        pool.run(lambda: x.sum().item())
        class Mine: pass

        type(pool.run(lambda: Mine())[0]) is Mine
    """
    result = subprocess.run(
        [sys.executable, "-i"], input=dedent(typed), cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert result.stdout == "[6]\nTrue\n", result.stderr


@pytest.mark.slow
def test_a_script_does_not_need_cloudpickle(tmp_path):
    script = """
        import sys; sys.modules["cloudpickle"] = None
        import sharded

        def double(x):
            return 2 * x

        if __name__ == "__main__":
            print(sharded.spawn(double, 1, 3, device="cpu"))
    """
    (tmp_path / "script.py").write_text(dedent(script))
    result = python(tmp_path / "script.py")
    assert result.stdout == "[6]\n", result.stderr
