"""The eager backend: a kernel as NumPy or torch operations, for any device, layout or subclass.

On plain torch tensors it uses the fused and `foreach` operations that torch.optim does, so it rounds
differently from a compiled kernel and keeps subnormal state. Otherwise each op is one library call.
"""

from talweg.backends.eager.call import EagerCall
from talweg.backends.eager.launch import run_kernel

__all__ = ["EagerCall", "run_kernel"]
