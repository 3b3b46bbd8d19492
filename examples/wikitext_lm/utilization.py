"""Model FLOPs utilization (MFU): the arithmetic that a model needs, as a share of what the devices can do."""

import math

import jax

from jax_flashattn.models import LanguageModel

from .options import ComputeOptions

# Dense 16-bit TFLOP/s, by a part of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 80GB HBM3": 989, "H200 NVL": 835, "H200": 989, "A100": 312}


def forward_flops(model: LanguageModel, seq_len: int) -> float:
    """For one token. A training step needs three times as many; what --remat repeats does not count.

    As is usual, attention counts every key of the row, whether or not a mask hides it.
    """
    config = model.config
    multiply_adds: float = config.vocab_size * config.hidden_size
    for name, weight in model.weights().items():
        if ".experts.up." in name or ".experts.down." in name:
            multiply_adds += getattr(config, "top_k", 1) * math.prod(weight.shape[1:])
        elif name.endswith("kernel"):
            multiply_adds += weight.size
        if name.endswith("attention.query.kernel"):  # [F, H, D]: logits, and the sum of values.
            multiply_adds += 2 * seq_len * math.prod(weight.shape[1:])
        if name.endswith("kda.dt_bias"):  # [H, D]: the [D, D] state is read twice and written once.
            multiply_adds += 3 * weight.size * weight.shape[1]
    return 2 * multiply_adds


class Meter:
    """Turns tokens/s into a record with the MFU too, if the peak of the `devices` at work is known."""

    def __init__(self, flops_per_token: float, options: ComputeOptions, devices: int = 1) -> None:
        kind = jax.devices()[0].device_kind
        known = next((peak for part, peak in _PEAK_TFLOPS.items() if part in kind), None)
        peak = options.peak_tflops or known
        self._share_per_token = flops_per_token / (peak * 1e12 * devices) if peak else None

    def record(self, tokens_per_second: float) -> dict[str, float]:
        mfu = {"mfu": tokens_per_second * self._share_per_token} if self._share_per_token else {}
        return {"tokens_per_second": tokens_per_second} | mfu

    def describe(self, tokens_per_second: float) -> str:
        mfu = self.record(tokens_per_second).get("mfu")
        return f"{tokens_per_second:,.0f} tokens/s" + (f", MFU {mfu:.1%}" if mfu else "")
