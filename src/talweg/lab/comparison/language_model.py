"""The built-in text problem: a small transformer that predicts the next byte."""

import sysconfig
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from talweg.lab.comparison.problem import Problem, make_data_path_error

CONTEXT_LENGTH = 64
VOCABULARY_SIZE = 256
MAX_BYTE_COUNT = 2**28
MIN_SEQUENCE_COUNT = 10
MAX_VALIDATION_SIZE = 512
MAX_TEST_SIZE = 2048
DEFAULT_RULES = (
    "adamw:lr=0.01,beta1=0.7,beta2=0.99,weight_decay=0.1,max_grad_norm=1",
    "muon:lr=0.03,momentum=0.8,max_grad_norm=1",
    "normuon:lr=0.03,momentum=0.8,max_grad_norm=1",
    "soap:lr=0.02,beta1=0.8,weight_decay=0.1,max_grad_norm=1",
)
# Third-party packages, directories that only some installations have, and generated tables.
_EXCLUDED_DIRECTORIES = {"site-packages", "dist-packages", "test", "idlelib", "encodings", "pydoc_data"}


class TransformerBlock(nn.Module):
    """Pre-norm causal self-attention and a feed-forward network.

    Queries, keys and values have separate projections, so that a matrix rule sees three matrices.
    """

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.projection = nn.Linear(width, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        normalized = self.attention_norm(hidden)
        # Each has the shape (batch, head, position, feature).
        queries, keys, values = (
            layer(normalized).unflatten(-1, (self.head_count, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        output: Tensor = hidden + self.feed_forward(hidden)
        return output


class ByteTransformer(nn.Module):
    """A decoder that maps bytes of shape (batch, position) to logits of shape (batch, position, 256)."""

    def __init__(self, width: int = 64, layer_count: int = 4, head_count: int = 4) -> None:
        super().__init__()
        self.byte_embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.position_embedding = nn.Embedding(CONTEXT_LENGTH, width)
        self.blocks = nn.Sequential(*(TransformerBlock(width, head_count) for _ in range(layer_count)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY_SIZE, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.byte_embedding(tokens.long()) + self.position_embedding.weight[: tokens.shape[1]]
        logits: Tensor = self.head(self.norm(self.blocks(hidden)))
        return logits


def compute_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy in nats per byte."""
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten().long())


def text(file: str | PathLike[str] | None = None) -> Problem:
    """Return next-byte prediction with a transformer of 4 layers and width 64.

    The text is cut into sequences of 64 bytes, which are assigned to the splits at random.

    Args:
        file: The text, of which the first 256 MiB are used. Defaults to the standard library's source.

    Returns:
        A problem of 400 steps on batches of 32 sequences, with up to 512 validation sequences and 2,048 test
        sequences. Its losses are in nats per byte.

    Raises:
        ValueError: If `file` is not a file, or is too short.
    """
    path = None if file is None else Path(file).expanduser()
    name = "standard library source" if path is None else path.name
    content = _read_standard_library() if path is None else _read_text_file(path)
    min_byte_count = MIN_SEQUENCE_COUNT * CONTEXT_LENGTH + 1
    if len(content) < min_byte_count:
        raise make_data_path_error(
            f"{name} has {len(content)} bytes, and at least {min_byte_count} are needed"
        )

    # Consecutive sequences share one byte: the last target of one is the first input of the next.
    tokens = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    sequences = tokens.unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH)
    sequences = sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))]
    validation_size = min(MAX_VALIDATION_SIZE, len(sequences) // 10)
    test_size = min(MAX_TEST_SIZE, len(sequences) // 10)
    splits = sequences.tensor_split([validation_size, validation_size + test_size])
    validation, test, train = ((split[:, :-1], split[:, 1:]) for split in splits)
    return Problem(
        ByteTransformer,
        train,
        compute_token_loss,
        validation=validation,
        test=test,
        steps=400,
        batch_size=32,
        rules=DEFAULT_RULES,
        name=f"{name}, byte-level transformer",
    )


def _read_text_file(path: Path) -> bytes:
    if not path.is_file():
        raise make_data_path_error(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    with path.open("rb") as stream:
        return stream.read(MAX_BYTE_COUNT)


def _read_standard_library() -> bytes:
    paths = []
    for directory, subdirectory_names, file_names in Path(sysconfig.get_path("stdlib")).walk():
        subdirectory_names[:] = set(subdirectory_names) - _EXCLUDED_DIRECTORIES
        paths += [directory / name for name in file_names if name.endswith(".py")]
    return b"".join(path.read_bytes() for path in sorted(paths))
