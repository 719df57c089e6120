"""Counting live gradients during a backward pass."""

import gc

from torch.multiprocessing.reductions import StorageWeakRef


def count_gradients_at(activation, parameters):
    """Return a list to which backward appends, at `activation`, how many `parameters` hold a gradient.

    The hooks have no reference to `parameters`, which would make `backward_step` delay their updates.
    """
    gc.collect()  # backward_step also waits for the hooks of earlier tests' unreachable graphs
    storages = []
    counts = []

    def record_gradient(parameter):
        storages.append(StorageWeakRef(parameter.grad.untyped_storage()))

    def count_gradients(_):
        assert storages, "no gradient was computed before this activation's"
        counts.append(sum(not storage.expired() for storage in storages))

    for parameter in parameters:
        parameter.register_post_accumulate_grad_hook(record_gradient)
    activation.register_hook(count_gradients)
    return counts
