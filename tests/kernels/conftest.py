import pytest
import torch

from kvguard_kernels.testing.interpreter import repair


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where the kernels run. A process either compiles or interprets, so one of the two is skipped."""
    if (request.param == "cuda") != torch.cuda.is_available():
        pytest.skip("kernels run on the GPU if there is one, and else in the interpreter")
    if request.param == "cpu":
        repair()
    return request.param


@pytest.fixture(autouse=True)
def _skip_fp8_on_older_gpus(request):
    layer = request.node.callspec.params.get("layer") if hasattr(request.node, "callspec") else None
    if (
        getattr(layer, "fp8", False)
        and torch.cuda.is_available()
        and torch.cuda.get_device_capability() < (8, 9)
    ):
        pytest.skip("this GPU has no FP8")
