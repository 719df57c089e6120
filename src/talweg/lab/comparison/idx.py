"""Read a directory in MNIST's format: images and labels as IDX files of bytes, optionally gzipped."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from talweg.lab.comparison.problem import make_data_path_error
from talweg.lab.errors import InputError

MAX_BYTE_COUNT = 2**31
"""The limit on one file's data. The largest dataset in this format, EMNIST ByClass, has a quarter of it."""

type ByteArray = NDArray[np.uint8]
_SPLIT_PATTERNS = {"train": "train", "t10k": "(t10k|test)"}
_GZIP_MAGIC = b"\x1f\x8b"


def load_mnist_directory(directory: Path) -> list[tuple[ByteArray, ByteArray]]:
    """Return `(images, labels)` for the training split and for the test split."""
    if not directory.is_dir():
        reason = "is a file, not a directory" if directory.exists() else "does not exist"
        raise make_data_path_error(f"{directory} {reason}")
    if (directory / "raw").is_dir():  # torchvision's layout
        directory /= "raw"
    if not any(directory.glob("*-ubyte*", case_sensitive=False)):
        raise make_data_path_error(f"{directory} has no MNIST-format files")
    splits: list[tuple[ByteArray, ByteArray]] = []
    for split in _SPLIT_PATTERNS:
        images_path = _find_file(directory, split, "images", ndim=3)
        labels_path = _find_file(directory, split, "labels", ndim=1)
        images = _read_file(images_path, ndim=3)
        labels = _read_file(labels_path, ndim=1)
        if len(images) != len(labels):
            raise InputError(
                f"{images_path} has {len(images)} images, but {labels_path.name} has {len(labels)} labels"
            )
        expected_shape = (splits[0][0] if splits else images).shape[1:]
        if images.shape[1:] != expected_shape:
            raise InputError(
                f"{images_path} has images of shape {images.shape[1:]}, expected {expected_shape}"
            )
        splits.append((images, labels))
    return splits


def _find_file(directory: Path, split: str, kind: str, ndim: int) -> Path:
    pattern = re.compile(rf"(\w.*-)?{_SPLIT_PATTERNS[split]}-{kind}[-.]idx{ndim}-ubyte(\.gz)?", re.IGNORECASE)
    paths = sorted(path for path in directory.iterdir() if pattern.fullmatch(path.name) and path.is_file())
    if not paths:
        raise InputError(f"{directory} has no {split}-{kind}-idx{ndim}-ubyte, with or without .gz")
    if len({path.name.removesuffix(".gz").replace(".", "-") for path in paths}) > 1:
        names = ", ".join(path.name for path in paths)
        raise InputError(f"{directory} holds more than one data set ({names}); give each its own directory")
    return paths[0]


def _read_file(path: Path, ndim: int) -> ByteArray:
    with path.open("rb") as file:
        # Compression is detected by content, because browsers decompress these files and keep the suffix.
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        try:
            return _parse_stream(stream, path, ndim)
        except EOFError:
            raise InputError(f"{path} is truncated: its gzip stream ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is corrupt: {error}") from None


def _parse_stream(stream: IO[bytes] | gzip.GzipFile, path: Path, ndim: int) -> ByteArray:
    magic = bytes([0, 0, 8, ndim])  # 8 is the type code of unsigned bytes
    header_size = 4 + 4 * ndim
    header = stream.read(header_size)
    if not magic.startswith(header[:4]):
        raise InputError(
            f"{path} is not in MNIST's format: it starts with 0x{header[:4].hex()}, not 0x{magic.hex()}"
        )
    if len(header) < header_size:
        raise InputError(f"{path} is truncated: it ends inside its header")
    shape = struct.unpack(f">{ndim}I", header[4:])
    size = math.prod(shape)
    if not 0 < size <= MAX_BYTE_COUNT:
        raise InputError(f"{path} declares {size:,} bytes of data; expected from 1 to {MAX_BYTE_COUNT:,}")
    data = stream.read(size + 1)
    if len(data) < size:
        raise InputError(f"{path} is truncated: it has {len(data):,} of its {size:,} bytes of data")
    if len(data) > size:
        raise InputError(f"{path} is corrupt: it has more than the {size:,} bytes of data that it declares")
    return np.frombuffer(data, np.uint8).reshape(shape)
