import pytest
import torch

from sharded.kernels import cuda_check, native
from tests.gpu import emulator
from tests.gpu.toolkit import needs_gpu


@pytest.fixture(scope="session")
def emulator_path(tmp_path_factory):
    return emulator.build(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def emulated(emulator_path):
    with emulator.emulating(emulator_path) as state:
        yield state


@pytest.fixture(params=["emulated", pytest.param("real", marks=needs_gpu)])
def gpu(request):
    """The default device for the test: the CPU behind the emulator, and then a GPU."""
    torch.manual_seed(0)
    if request.param == "emulated":
        request.getfixturevalue("emulated")
        yield torch.device("cpu")
        return
    if native.cuda is None:
        pytest.skip(native.why_cuda_missing)
    with torch.device("cuda", torch.cuda.current_device()) as device:
        assert all(cuda_check.is_trusted(device, dtype) for dtype in native.KERNEL_DTYPES)
        yield device
