import os

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"  # models and datasets are made on the spot, or are in the cache
os.environ["LINEARARD_REUSE"] = "0"  # the folders of all tests are siblings
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

pytest.register_assert_rewrite("tests.support")

from linearard_dist.launchers import process  # noqa: E402
from tests.support import tiny, warm  # noqa: E402

if not torch.cuda.is_available():  # CUDA does not survive a fork
    process.start = warm.start  # tests that run a command still start cold

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    return tiny.Assets(tmp_path_factory.mktemp("assets"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Where Triton kernels run: in the interpreter, or on the GPU. One process can do only one of the two."""
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    return request.param


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.support.s3 import Server

    with pytest.MonkeyPatch.context() as patch:
        server = Server()
        for name, value in (server.environment | {"LINEARARD_CACHE": str(tmp_path_factory.mktemp("cache"))}).items():
            patch.setenv(name, value)
        yield server
        server.close()
