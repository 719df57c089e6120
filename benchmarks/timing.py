"""Timing on a noisy machine, and Markdown output. Calls are interleaved, and their medians are compared."""

import statistics
import time


def do_nothing():
    pass


def time_interleaved(calls, seconds=0.25, rounds=7, synchronize=do_nothing):
    """Time several functions in alternation, so that background load affects all of them equally.

    In each round, each function gets one warm-up call and then at least one timed call.

    Args:
        calls: A dict from a name to a function, or to a `(setup, function)` pair. `setup` runs before
            every call and is not timed.
        seconds: The approximate total time to spend on each function.
        rounds: The number of rounds.
        synchronize: A function that blocks until the accelerator is idle.

    Returns:
        A dict from each name to the median time per call, in microseconds.
    """
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, entry in calls.items():
            setup, call = entry if isinstance(entry, tuple) else (do_nothing, entry)
            samples[name] += _collect_samples(setup, call, seconds / rounds, synchronize)
    return {name: 1e6 * statistics.median(durations) for name, durations in samples.items()}


def _collect_samples(setup, call, seconds, synchronize):
    setup()
    call()
    durations = []
    deadline = time.perf_counter() + seconds
    while True:
        setup()
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        end = time.perf_counter()
        durations.append(end - start)
        if end > deadline:
            return durations


def print_row(*cells):
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    """Start a Markdown table."""
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_speedup(talweg_time, baseline_time):
    """Format the speedup over the baseline, followed by talweg's time. Both times are in microseconds."""
    decimals = 1 if talweg_time < 100 else 0
    return f"{baseline_time / talweg_time:.2f}× ({talweg_time:,.{decimals}f} µs)"


def measure_speedup(talweg_call, *baseline_calls, **timing_options):
    """Time `talweg_call` against the fastest of `baseline_calls`, and return the formatted speedup."""
    calls = dict(enumerate([talweg_call, *baseline_calls]))
    talweg_time, *baseline_times = time_interleaved(calls, **timing_options).values()
    return format_speedup(talweg_time, min(baseline_times))
