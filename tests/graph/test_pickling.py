"""Pickling rules that are defined in a function or in `__main__`."""

import pickle

import numpy as np
import pytest

import talweg
from tests.subprocesses import run_python

cloudpickle = pytest.importorskip("cloudpickle")

MAIN_PROGRAM = """
import pickle, cloudpickle, talweg

@talweg.rule
def halve(x, g, *, lr=0.5):
    return x - lr * g

@halve.reports
def _(x):
    return 10 * x

assert pickle.loads(pickle.dumps(halve)) is halve
print(cloudpickle.dumps(halve).hex())
"""


def evaluate_after_one_step(rule):
    optimizer = talweg.ArrayOptimizer(np.ones(1), rule)
    optimizer.step(np.ones(1))
    with optimizer.eval_weights() as weights:
        return weights[0]


def test_local_rule_survives_cloudpickle():
    @talweg.rule
    def descend(x, g, *, lr: talweg.Fraction = 0.5):
        return x - lr * g

    assert (
        evaluate_after_one_step(pickle.loads(cloudpickle.dumps(descend.with_defaults("slow", lr=0.25))))
        == 0.75
    )


def test_rule_from_main_reaches_another_process():
    pickled = bytes.fromhex(run_python("-c", MAIN_PROGRAM))
    assert evaluate_after_one_step(pickle.loads(pickled)) == 5
