import gzip
import json
import struct

import numpy as np
import pytest
import torch

from talweg import lab

pytestmark = [pytest.mark.cpu, pytest.mark.lab, pytest.mark.usefixtures("shorten_timings")]

IMAGES = np.arange(8 * 2 * 3, dtype=np.uint8).reshape(8, 2, 3) * 5
LABELS = np.array([0, 1, 2, 0, 1, 2, 0, 4], np.uint8)


def encode_idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_dataset(directory, rename=str, compress=bytes):
    directory.mkdir(exist_ok=True)
    for split, count in (("train", 8), ("t10k", 3)):
        (directory / rename(f"{split}-images-idx3-ubyte")).write_bytes(compress(encode_idx(IMAGES[:count])))
        (directory / rename(f"{split}-labels-idx1-ubyte")).write_bytes(compress(encode_idx(LABELS[:count])))
    return directory


@pytest.mark.parametrize(
    "variants",
    [
        [(str, bytes)],
        [("{}.gz".format, gzip.compress)],
        [("{}.gz".format, bytes)],
        [(str, bytes), ("{}.gz".format, gzip.compress)],
        [(lambda name: name.replace("-idx", ".idx"), bytes)],
        [(lambda name: "emnist-digits-" + name.replace("t10k", "test"), bytes)],
    ],
    ids=["plain", "gzip", "unpacked by a browser", "torchvision", "dotted", "emnist"],
)
def test_distributed_directory_layouts_are_read(tmp_path, variants):
    for rename, compress in variants:
        write_dataset(tmp_path / "data", rename, compress)
    problem = lab.mnist("data", hidden=[7])
    torch.testing.assert_close(problem.train[0], torch.arange(48.0).reshape(8, 6) * 5 / 255)
    assert problem.train[1].tolist() == LABELS.tolist() and problem.test[1].tolist() == [0, 1, 2]
    assert [tuple(parameter.shape) for parameter in problem.model().parameters()] == [
        (7, 6),
        (7,),
        (5, 7),
        (5,),
    ]


def test_network_has_relu_and_glorot_weights(tmp_path):
    first, activation, *_, last = lab.mnist(write_dataset(tmp_path / "data"), hidden=[594]).model()
    assert isinstance(activation, torch.nn.ReLU) and isinstance(last, torch.nn.Linear)
    assert first.weight.abs().max().item() == pytest.approx(0.1, rel=0.01)  # √(6 / (6 + 594))
    assert not first.bias.any()


def test_command_trains_on_directory(talweg, tmp_path):
    arguments = "--hidden", "4,3", "--rule", "adam", "--batch-size", "full", "--json"
    (record,) = json.loads(talweg("compare", "--data", write_dataset(tmp_path / "data"), *arguments).out)
    assert record["state_bytes"] == 8 * (7 * 4 + 5 * 3 + 4 * 5)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (encode_idx(IMAGES)[:-1], "truncated"),
        (encode_idx(IMAGES)[:9], "truncated"),
        (b"", "truncated"),
        (gzip.compress(encode_idx(IMAGES))[:-12], "truncated"),
        (gzip.compress(encode_idx(IMAGES))[:-8] + bytes(8), "corrupt"),
        (encode_idx(IMAGES) + b"\0", "corrupt"),
        (b"<!DOCTYPE html><title>403</title>", "not in MNIST's format"),
        (encode_idx(LABELS), "not in MNIST's format"),
        (struct.pack(">4I", 0x803, 2**31, 28, 28), "expected from 1 to"),
        (encode_idx(IMAGES[:0]), "declares 0 bytes"),
        (encode_idx(IMAGES[:2]), "2 images"),
        (encode_idx(IMAGES[:3, :1]), "(1, 3)"),
        (None, "has no"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_named_in_error(run_expecting_error, tmp_path, contents, message):
    file = write_dataset(tmp_path / "data") / "t10k-images-idx3-ubyte"
    if contents is None:
        file.unlink()
    else:
        file.write_bytes(contents)
    line = run_expecting_error("compare", "--data", "data")
    assert message in line and file.name in line


def test_two_datasets_in_one_directory_are_rejected(run_expecting_error, tmp_path):
    write_dataset(write_dataset(tmp_path / "data", "a-{}".format), "b-{}".format)
    assert "more than one data set" in run_expecting_error("compare", "--data", "data")


def test_torchvision_raw_subdirectory_is_read(tmp_path):
    (tmp_path / "MNIST").mkdir()
    write_dataset(tmp_path / "MNIST/raw")
    assert lab.mnist("MNIST").train[1].tolist() == LABELS.tolist()
