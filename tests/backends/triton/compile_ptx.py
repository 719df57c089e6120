"""Compiles kernels for an NVIDIA architecture and prints statistics of their PTX as JSON. Needs no GPU.

    python -m tests.backends.triton.compile_ptx 90

It runs as a separate process, because Triton cannot compile while TRITON_INTERPRET is set.
"""

import json
import re
import sys
from collections import Counter

import talweg
from talweg import ops, rules
from tests.internals import build_all_kernels, build_kernel, compile_to_ptx

ARCHITECTURES = (80, 90)
WARP_SIZE = 32
ALL_OPTIONS = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9}

# Captures the opcode of an instruction, after its optional predicate such as `@!%p1`.
OPCODE_PATTERN = re.compile(r"^\s+(?:@!?%p\d+\s+)?([a-z]+[\w.]*)\s", re.MULTILINE)


@talweg.rule
def rule_with_ünicode_name(x, g, m, *, t, lr=0.1):
    """Use the operations that no built-in rule applies element-wise, under a name that is invalid in PTX."""
    condition = ((g > 0) | (t > 2)) ^ (lr < 1)
    m = ops.where(condition, ops.exp(-m), ops.log(abs(g)) ** lr + 2**g)
    return x - m, m


@talweg.rule
def rule_with_every_reduction(x, g, rows: talweg.PerRow, columns: talweg.PerColumn, total: talweg.Global):
    scaled = g * rows * columns
    return x / ops.norm(scaled), ops.sum(scaled, axis=-1), ops.sum(scaled, axis=-2), total + ops.global_sum(g)


ELEMENTWISE_RULES = [rule for rule in rules.RULES.values() if len(build_all_kernels(rule)) == 1]
KERNELS = {rule.name: build_kernel(rule) for rule in ELEMENTWISE_RULES} | {
    "all_options": build_kernel(rules.adamw, state_dtype="bfloat16", **ALL_OPTIONS),
    "ema_only": build_kernel(rules.nag, "ema_only", **ALL_OPTIONS),
    "norm": build_kernel(rules.sgd, "norm", weight_dtype="bfloat16"),
    "8bit": build_kernel(rules.adamw, weight_dtype="bfloat16", state_dtype="8bit", master_weights=True),
    "float16": build_kernel(rules.momentum, weight_dtype="float16"),
    "float64": build_kernel(rules.adamw, weight_dtype="float64", state_dtype="float64"),
    "custom": build_kernel(rule_with_ünicode_name),
}


def collect_ptx_statistics(kernel, architecture):
    from triton.backends.compiler import GPUTarget

    compiled = compile_to_ptx(kernel, GPUTarget("cuda", architecture, WARP_SIZE))
    return {
        "architecture": int(re.search(r"\.target sm_(\d+)", compiled.ptx)[1]),
        "opcode_counts": Counter(OPCODE_PATTERN.findall(compiled.ptx)),
        "thread_count": WARP_SIZE * compiled.warp_count,
        "tile_bytes": {"ld": compiled.loaded_bytes, "st": compiled.stored_bytes},
    }


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    statistics = {name: collect_ptx_statistics(kernel, architecture) for name, kernel in KERNELS.items()}
    staged_kernels = build_all_kernels(rule_with_every_reduction)
    statistics["staged"] = [collect_ptx_statistics(kernel, architecture) for kernel in staged_kernels]
    json.dump(statistics, sys.stdout)
