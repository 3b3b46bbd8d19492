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
    if any(gpu.capability < 80 for gpu in dispatch.gpus()):
        pytest.skip(dispatch.device_obstacle().reason)
    if dispatch.device_obstacle() or not extension.kernels:
        pytest.fail(f"A fitting GPU is here, but {dispatch.device_obstacle() or 'no kernels were built'}")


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


@pytest.fixture(scope="module")
def quick_compiles():
    """For tiny models, which on a CPU spend nearly all of their time compiling. A GPU's programs stay."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(*devices)` gives this machine those GPUs, and this build every kernel or `kernels`."""

    def pretend(*devices, kernels=extension.rows, cuda=None, patch=monkeypatch):
        patch.setattr(extension, "kernels", kernels)
        patch.setattr(extension, "cuda", cuda)
        patch.setattr(dispatch, "cuda_devices", lambda: list(devices))

    return pretend


@pytest.fixture
def lower_for_cuda(monkeypatch, pretend):
    """`lower_for_cuda(f, *args)` is the StableHLO of `f` for a GPU, whatever this machine and build hold.

    To try a narrower build, pass `kernels`, a collection of names; to try certain GPUs, `devices`; to try a
    driver, a stand-in for `extension.cuda`.
    """

    def lower(function, *args, kernels=None, devices=(), cuda=None):
        with monkeypatch.context() as patch:
            pretend(*devices, kernels=extension.rows if kernels is None else kernels, cuda=cuda, patch=patch)
            # A new function each time, since JAX would reuse a lowering made for another build.
            traced = jax.jit(lambda *args: function(*args)).trace(*args)
            return traced.lower(lowering_platforms=("cuda",)).as_text()

    dispatch.warn_once.cache_clear()
    dispatch.suggest_cudnn_once.cache_clear()
    return lower
