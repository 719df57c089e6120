"""Time the eager backend against torch's `foreach=True`: python -m benchmarks.eager [MODEL ...]"""

import argparse

from benchmarks.baselines import make_parameters, make_talweg_optimizer, make_torch_optimizer
from benchmarks.timing import measure_speedup, print_header, print_row


def measure_class(class_name, model):
    optimizer = make_talweg_optimizer(class_name, make_parameters(model), backend="eager")
    baseline = make_torch_optimizer(class_name, make_parameters(model), "foreach")
    return measure_speedup(optimizer.step, baseline.step, seconds=0.1, rounds=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["tiny", "mlp", "lora", "many", "minilm"])
    parser.add_argument("--classes", nargs="+", default=["SGD", "Adagrad", "RMSprop", "AdamW"])
    args = parser.parse_args()
    print_header("eager against `foreach=True`", *args.models)
    for class_name in args.classes:
        print_row(class_name, *(measure_class(class_name, model) for model in args.models))


if __name__ == "__main__":
    main()
