"""Compiles the Triton kernels for GPUs that are not there. It runs as a program, without the interpreter.

A stand-in driver names the target, so the launch code and Triton's own specialisation are the real ones.
"""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from nemo_distloss.kernels.interface import DIVERGENCES, PairSpec, RowSpec, stat_dtype
from nemo_distloss.kernels.triton import divergence as triton_divergence
from nemo_distloss.kernels.triton import experts as triton_experts
from nemo_distloss.kernels.triton import gathered as triton_gathered
from nemo_distloss.kernels.triton import kernel as triton_kernel
from nemo_distloss.kernels.triton import matmul as triton_matmul
from nemo_distloss.kernels.triton import summary as triton_summary
from nemo_distloss.kernels.triton import tokens as triton_tokens


class CompileOnly:
    def __init__(self, kernel):
        self.kernel, self.compiled = kernel, []

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.compiled.append(self.kernel.warmup(*args, grid=grid, **kwargs))


def launch(shape, dtype, spec):
    """The rows are aligned if their length is 8192, and the last column is then left out, as the head's padding is."""
    logits, rows = torch.empty(shape, dtype=dtype)[..., :8191], shape[0] * shape[1]
    labels, factors = torch.zeros(rows, dtype=torch.int64), torch.zeros(rows, 5, dtype=stat_dtype(dtype))
    triton_kernel.mask_tokens(labels, factors[:, 0].contiguous(), -100, factors.dtype, True)
    triton_kernel.unmasked_first(labels)
    triton_kernel.row_stats(logits, labels, spec)
    triton_kernel.row_grad(logits, labels, factors, logits, spec)
    stats, grad = torch.zeros(2, rows, 6, dtype=factors.dtype), factors[:, 0]
    triton_kernel.finish_rows(stats, labels, spec.scale, spec.valid)
    triton_kernel.grad_factors(stats[0], labels, [grad, *[grad if spec.with_sum else None] * 3], spec.scale, spec.valid)


def launch_divergence(rows, width, dtype, spec):
    """The rows are aligned, as the head's are, and need not be a whole number of vectors long."""
    logits, teacher = (torch.empty(rows, 8192, dtype=each)[:, :width] for each in (dtype, torch.bfloat16))
    labels, factors = torch.zeros(rows, dtype=torch.int64), torch.zeros(rows, 6, dtype=stat_dtype(dtype))
    triton_kernel.divergence_sums(logits, teacher, labels, factors[:, :4].contiguous(), spec)
    triton_kernel.divergence_grad(logits, teacher, labels, factors, spec)


def launch_experts(rows, dtype, halves):
    pre, hidden = (torch.empty(rows, width, dtype=dtype) for width in (halves * 768, 768))
    weights = torch.empty(rows, dtype=stat_dtype(dtype))
    triton_experts.activate(pre, weights, hidden)
    triton_experts.activate_backward(pre, weights, hidden, pre)
    triton_experts.gather_sum(hidden, torch.zeros(rows, 8, dtype=torch.int64))


def launch_support(rows, count, dtype):
    hidden, weight = (torch.empty(height, 768, dtype=dtype) for height in (rows, 64))
    columns = torch.zeros(rows, count, dtype=torch.int64)
    dots = triton_gathered.gathered_dots(hidden, weight, columns)
    triton_gathered.gathered_sums(weight.to(dots.dtype), hidden, columns.flatten(), dots.flatten(), columns[0], True)


def main():
    places = [(triton_kernel, "stats_kernel"), (triton_kernel, "grad_kernel")]
    places += [(triton_divergence, "sums_kernel"), (triton_divergence, "grad_kernel")]
    places += [(triton_experts, f"{name}_kernel") for name in ("forward", "backward", "gather_sum")]
    places += [(triton_gathered, "dots_kernel"), (triton_gathered, "sums_kernel")]
    places += [(triton_summary, "finish_kernel"), (triton_summary, "factors_kernel")]
    places += [(triton_tokens, "mask_kernel"), (triton_tokens, "partition_kernel"), (triton_matmul, "matmul_kernel")]
    found, originals = {}, [getattr(*place) for place in places]
    for number, capability in enumerate((80, 90, 100)):
        driver = SimpleNamespace(
            get_current_target=lambda c=capability: GPUTarget("cuda", c, 32),
            get_current_device=lambda n=number: n,
            get_current_stream=lambda _: 0,
        )
        triton.runtime.driver.set_active(driver)
        kernels = [CompileOnly(kernel) for kernel in originals]
        for place, kernel in zip(places, kernels, strict=True):
            setattr(*place, kernel)
        for rows in [(1, 1), (1, 16), (3, 7), (2, 1024)]:
            launch((*rows, 8192), torch.bfloat16, RowSpec(0, 8191))
            launch_divergence(rows[0] * rows[1], 8191, torch.bfloat16, PairSpec("forward_kl"))
            launch_experts(rows[0] * rows[1], torch.bfloat16, 2)
            launch_support(rows[1], rows[0] * 8 - 7, torch.bfloat16)
        tile, hidden = torch.empty(2, 100, 320, dtype=torch.bfloat16)
        triton_kernel.wide_matmul(torch.empty(264, 320), tile[:, :264].T, hidden, add=True)
        gemm = kernels[-1].compiled[0].asm["ptx"]
        found[f"sm_{capability}"] = {
            "variants": [len({compiled.hash for compiled in kernel.compiled}) for kernel in kernels],
            "wide_loads": ["ld.global.v4" in kernel.compiled[0].asm["ptx"] for kernel in kernels[:9]],
            "asserts": "__assertfail" in kernels[9].compiled[0].asm["ptx"],
            "tensor_cores": "mma" in gemm and "ld.global.b16" not in gemm,
        }
        for dtype in (torch.float16, torch.float32, torch.float64) if capability == 90 else (torch.float32,):
            launch((2, 3, 5001), dtype, RowSpec(5001, 4000, 0.5, 30.0, True, True, True))
            launch_experts(3, dtype, 1)
            launch_support(3, 5, dtype)
            for kind in DIVERGENCES[1:] if dtype == torch.float32 else DIVERGENCES[2:]:
                launch_divergence(3, 200, dtype, PairSpec(kind, 0.3, 0.5, 30.0, 20.0))
        assert all(compiled.asm["cubin"] for kernel in kernels for compiled in kernel.compiled)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
