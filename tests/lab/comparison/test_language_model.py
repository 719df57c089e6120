"""The built-in text problem."""

import json
import math
import random
from pathlib import Path

import pytest
import torch

from talweg import lab

pytestmark = [pytest.mark.cpu, pytest.mark.lab, pytest.mark.usefixtures("shorten_timings")]


def test_splits_are_disjoint_sequences_with_next_byte_targets():
    content = random.Random(0).randbytes(64 * 50 + 1)
    Path("random.bin").write_bytes(content)
    problem = lab.text("random.bin")
    offsets = []
    for inputs, targets in (problem.train, problem.validation, problem.test):
        for sequence, target in zip(inputs.tolist(), targets.tolist()):
            offset = content.index(bytes(sequence))
            assert bytes(target) == content[offset + 1 : offset + 65]
            offsets.append(offset)
    assert sorted(offsets) == list(range(0, 64 * 50, 64))


def test_default_text_is_python_source():
    inputs, _ = lab.text().train
    assert inputs.numel() > 10**6
    assert b"def __init__(self" in inputs[:2000].numpy().tobytes()


def test_model_is_causal():
    model = lab.text().model()
    tokens = torch.randint(255, (1, 64))
    changed_tokens = tokens.clone()
    changed_tokens[0, 20] += 1
    is_changed = (model(tokens) != model(changed_tokens)).any(-1)[0]
    assert is_changed.tolist() == [False] * 20 + [True] * 44


def test_default_rules_learn_repetitive_text(talweg):
    Path("alphabet.txt").write_text("abcdefghijklmnopqrstuvwxyz" * 30)
    status, out, _ = talweg(
        "compare", "text", "--data", "alphabet.txt", "--steps", 12, "--batch-size", 2, "--json"
    )
    records = json.loads(out)
    assert status == 0
    assert [record["rule"] for record in records] == ["adamw", "muon", "normuon", "soap"]
    for record in records:
        assert record["validation_loss"] < math.log(26)
        assert record["validation_accuracy"] > 0.5
