"""Compiling in unusual processes: from racing threads, and where executable memory is denied."""

import sys

import pytest

from tests.subprocesses import run_python

RACING_THREADS = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np, talweg

def run_minimize(rule):
    return talweg.minimize(lambda x: (x @ x, 2 * x), np.ones(4), rule, lr=0.1, max_steps=300).fun

with ThreadPoolExecutor(8) as pool:
    assert max(pool.map(run_minimize, ["adam", "nag"] * 4)) < 1e-6
print("converged")
"""

# PR_SET_MDWE is the kernel feature behind systemd's MemoryDenyWriteExecute. It affects only this process.
DENIED_EXECUTABLE_MEMORY = """
import ctypes, sys
PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0):
    sys.exit()
import numpy as np, talweg

weights = np.ones(200_000, np.float32)
optimizer = talweg.ArrayOptimizer(weights, "adam", lr=0.5, ema_decay=0.5, state_dtype="8bit")
optimizer.step(np.ones_like(weights))
optimizer.load_state_dict(optimizer.state_dict())
with optimizer.eval_weights():
    assert np.allclose(weights, 0.75)
print(optimizer.plan())
assert abs(talweg.minimize(lambda x: (x * x, 2 * x), 1.0, "nag", lr=0.1, max_steps=300).x) < 1e-6
"""


def test_first_calls_from_eight_threads_succeed():
    assert [run_python("-c", RACING_THREADS) for _ in range(2)] == ["converged\n"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="uses prctl")
def test_eager_backend_is_used_where_executable_memory_is_denied():
    plan = run_python("-c", DENIED_EXECUTABLE_MEMORY)
    if not plan:
        pytest.skip("this kernel lacks PR_SET_MDWE")
    assert plan.startswith("eager: ") and "denies executable memory" in plan
