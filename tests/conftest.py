"""Selects the device and the backends on which the tests run.

    pytest                  on the CPU, with a sample of the tests also under Triton's interpreter
    pytest --interpret-all  on the CPU, with every `backend` test also under Triton's interpreter
    pytest --device cuda    on a GPU, except for tests that are marked `cpu`

This module imports torch lazily, so that the NumPy tests run without it.
"""

import importlib.util
import os
import sys

import pytest

LAB_PACKAGES = ("matplotlib", "rich", "sklearn")


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", help="default device of torch's factory functions, such as cuda"
    )
    parser.addoption(
        "--interpret-all", action="store_true", help="run every backend test under Triton's interpreter"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: runs on the CPU regardless of --device")
    config.addinivalue_line("markers", "cuda: requires --device cuda")
    config.addinivalue_line("markers", "lab: requires the packages of the lab extra")
    device = config.option.device
    os.environ["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"  # Triton reads it at import time.
    if device.startswith("cuda"):
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError(
                f"--device {device} requires a GPU, but torch.cuda.is_available() is False"
            )


def get_test_device(node):
    return "cpu" if node.get_closest_marker("cpu") else node.config.option.device


def pytest_generate_tests(metafunc):
    """Parametrize a test's `backend` argument with each backend that supports the test's device."""
    if "backend" not in metafunc.fixturenames:
        return
    if any("backend" in marker.args[0] for marker in metafunc.definition.iter_markers("parametrize")):
        return
    device = get_test_device(metafunc.definition)
    backends = ["llvm", "eager"] if device == "cpu" else ["eager"]
    # One process either interprets Triton or compiles it, so Triton supports only the `--device` device.
    if device == metafunc.config.option.device and importlib.util.find_spec("triton"):
        backends.append("triton")
    metafunc.parametrize("backend", backends)


def get_coverage_keys(item, arguments):
    """Return keys for the test function of `item` and for each of its arguments, scoped to its module.

    The values of `case` and `seed` are left out, except in test_rules.py, which must cover every case.
    """
    ignored_names = () if item.path.name == "test_rules.py" else ("case", "seed")
    keys = {(item.path, item.originalname)}
    for name, value in arguments.items():
        if name not in ignored_names:
            keys.add((item.path, name, repr(value)))
    return keys


def pytest_collection_modifyitems(config, items):
    """Deselect each interpreted Triton test that adds no coverage key, because the interpreter is slow."""
    if config.option.device != "cpu" or config.option.interpret_all:
        return
    covered_keys = set()
    redundant_items = set()
    for item in reversed(items):
        arguments = item.callspec.params if hasattr(item, "callspec") else {}
        if arguments.get("backend") != "triton":
            continue
        keys = get_coverage_keys(item, arguments)
        if keys <= covered_keys:
            redundant_items.add(item)
        covered_keys |= keys
    config.hook.pytest_deselected(items=list(redundant_items))
    items[:] = [item for item in items if item not in redundant_items]


def pytest_runtest_setup(item):
    if item.path.parent.name == "triton" or "triton" in item.name:
        pytest.importorskip("triton", minversion="3.6")
    if item.get_closest_marker("lab"):
        for package in LAB_PACKAGES:
            pytest.importorskip(package)
    if item.get_closest_marker("cuda") and not get_test_device(item).startswith("cuda"):
        pytest.skip("requires --device cuda")


@pytest.fixture(autouse=True)
def _set_seed_and_default_device(request):
    torch = sys.modules.get("torch")  # Collection has imported torch if any test module uses it.
    if torch is not None:
        torch.manual_seed(0)
    device = get_test_device(request.node)
    if torch is None or device == "cpu":
        yield
    else:
        with torch.device(device):
            yield


@pytest.fixture
def set_thread_count():
    """Provide `torch.set_num_threads`, and restore the thread count after the test."""
    import torch

    initial_thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(initial_thread_count)
