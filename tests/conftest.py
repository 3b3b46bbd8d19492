"""Settings and fixtures for every test.

`-k cutlass` selects exactly the cases that need a GPU, so keep that word out of all other names and ids.
"""

import os

# Several test processes share the cores and one GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from jax_flashattn._core import dispatch, extension

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 8)


def require_kernels():
    if not dispatch.cuda_devices():
        pytest.skip("needs a GPU")
    if not all(map(dispatch.families, dispatch.cuda_devices())):
        pytest.skip(dispatch.device_obstacle().reason)
    if dispatch.device_obstacle() or not extension.kernels:
        obstacle = dispatch.device_obstacle() or dispatch.missing_kernel("any", "any")
        pytest.fail(f"A fitting GPU is here, but {obstacle}")


@pytest.fixture(params=["xla", "cutlass"])
def implementation(request):
    """Runs a test on the portable path and on the kernels."""
    if request.param == "cutlass":
        require_kernels()
    return request.param


@pytest.fixture(params=["cutlass"])
def kernels(request):
    """The `implementation` of a test that makes sense on the kernels alone."""
    require_kernels()
    return request.param


class EveryKernel:
    def __contains__(self, name):
        return True


@pytest.fixture
def lower_for_cuda(monkeypatch):
    """`lower_for_cuda(f, *args)` is the StableHLO of `f` for a GPU, whatever this machine and build hold.

    To try a narrower build, pass `kernels`, a collection of names; to try certain GPUs, `devices`; to try a
    driver, a stand-in for `extension.cuda`.
    """

    def lower(function, *args, kernels=None, devices=(), cuda=None):
        with monkeypatch.context() as patch:
            patch.setattr(extension, "kernels", EveryKernel() if kernels is None else kernels)
            patch.setattr(extension, "cuda", cuda)
            patch.setattr(dispatch, "cuda_devices", lambda: list(devices))
            # A new function each time, since JAX would reuse a lowering made for another build.
            traced = jax.jit(lambda *args: function(*args)).trace(*args)
            return traced.lower(lowering_platforms=("cuda",)).as_text()

    dispatch.warn_once.cache_clear()
    dispatch.suggest_cudnn_once.cache_clear()
    return lower
