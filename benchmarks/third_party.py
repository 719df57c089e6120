"""Time the classes that torch lacks against their packages: python -m benchmarks.third_party [MODEL ...]"""

import argparse
from functools import partial

import lion_pytorch
import schedulefree

from benchmarks.baselines import make_parameters
from benchmarks.models import DEFAULT_MODELS
from benchmarks.timing import measure_speedup, print_header, print_row
from talweg import optim


def make_schedule_free(parameters, foreach):
    optimizer = schedulefree.AdamWScheduleFree(parameters, foreach=foreach)
    optimizer.train()
    return optimizer


BASELINES = {
    "Lion": [lion_pytorch.Lion],
    "ScheduleFreeAdamW": [partial(make_schedule_free, foreach=foreach) for foreach in (False, True)],
}
"""For each talweg class, a factory for each mode of the third-party implementation."""


def measure_class(class_name, model):
    factories = [getattr(optim, class_name), *BASELINES[class_name]]
    return measure_speedup(*(factory(make_parameters(model)).step for factory in factories))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(DEFAULT_MODELS))
    models = parser.parse_args().models
    print_header("step(), against the package's fastest mode", *models)
    for class_name in BASELINES:
        print_row(class_name, *(measure_class(class_name, model) for model in models))


if __name__ == "__main__":
    main()
