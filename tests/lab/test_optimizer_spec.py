import pytest

from talweg import rules
from talweg.lab import style
from talweg.lab.errors import InputError
from talweg.lab.optimizer_spec import parse_spec

RULE_SOURCE = """
import talweg

@talweg.rule
def custom(x, g, *, lr, mode="1", on=False):
    return x - lr * g

other = 3
"""


@pytest.mark.parametrize(
    ("text", "rule", "hyperparameters", "label"),
    [
        ("Adam", rules.adam, {}, "adam"),
        (
            "adadelta:rho=0.95,eps=1e-6",
            rules.adadelta,
            {"rho": 0.95, "eps": 1e-6},
            "adadelta rho=0.95 eps=1e-06",
        ),
        (" sgd : lr = 1 , ", rules.sgd, {"lr": 1.0}, "sgd lr=1"),
        ("adam lr=0.1 eps=1e-06", rules.adam, {"lr": 0.1, "eps": 1e-6}, "adam lr=0.1 eps=1e-06"),
        ("adam:amsgrad=true", rules.adam, {"amsgrad": True}, "adam amsgrad=True"),
        ("adam:amsgrad=False", rules.adam, {"amsgrad": False}, "adam amsgrad=False"),
        ("nadam:form='ruder'", rules.nadam, {"form": "ruder"}, "nadam form=ruder"),
        ("adam:state_dtype=8bit", rules.adam, {"state_dtype": "8bit"}, "adam state_dtype=8bit"),
        ("adam:ema_decay=none", rules.adam, {"ema_decay": None}, "adam ema_decay=None"),
    ],
)
def test_valid_spec_is_parsed(text, rule, hyperparameters, label):
    spec = parse_spec(text)
    assert (spec.rule, spec.hyperparameters, spec.label) == (rule, hyperparameters, label)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("adamm", "did you mean 'adam'"),
        ("adam:beta=0.9", "no hyperparameter 'beta'"),
        ("adam:betas=(0.9, 0.99)", "no hyperparameter 'betas'; did you mean 'beta"),
        ("adam:beta1=1", r"beta1 must be in \[0, 1\), got 1.0"),
        ("adam:lr=nan", "lr must be in"),
        ("adam:lr=true", "lr must be a number"),
        ("adam:lr=0,001", "expected name=value, got '001'"),
        ("adam:lr=1,lr=2", "lr is given twice"),
        ("adam:amsgrad=maybe", "amsgrad must be one of"),
        ("absent.py:custom", "absent.py: no such file"),
        ("user_rules.py", "as in user_rules.py:name"),
        ("user_rules.py:cutsom", "did you mean 'custom'"),
        ("user_rules.py:other", "not a rule"),
        ("user_rules.py:custom", "lr has no default"),
    ],
)
def test_invalid_spec_raises(text, message, tmp_path):
    (tmp_path / "user_rules.py").write_text(RULE_SOURCE)
    with pytest.raises(InputError, match=message):
        parse_spec(text)


def test_file_is_imported_once_and_shadows_no_module(tmp_path):
    import json

    (tmp_path / "json.py").write_text(RULE_SOURCE)
    first, second = parse_spec("json.py:custom:lr=0.5,mode=2"), parse_spec(f"{tmp_path}/json.py:custom:lr=1")
    assert first.rule is second.rule
    assert first.hyperparameters == {"lr": 0.5, "mode": "2"}
    assert __import__("json") is json


def test_builtin_rules_have_distinct_line_styles():
    assert len({tuple(style.get_line_style(index).values()) for index in range(len(rules.RULES))}) == len(
        rules.RULES
    )


def test_file_with_bom_and_crlf_is_loaded(tmp_path):
    (tmp_path / "My rules.PY").write_text(RULE_SOURCE, encoding="utf-8-sig", newline="\r\n")
    assert parse_spec("My rules.PY:custom:lr=1").label == "custom lr=1"


@pytest.mark.parametrize("file", ["user_rules.py", "ideas/deep.py", "my rule-2.py", "lambda.py"])
def test_import_statement_runs(file, tmp_path):
    (tmp_path / "ideas").mkdir()
    (tmp_path / file).write_text(RULE_SOURCE)
    namespace = {}
    exec(parse_spec(f"{file}:custom:lr=1").reference.format_import(), namespace)
    assert namespace["custom"].name == "custom"


def test_file_can_import_from_working_directory(tmp_path):
    (tmp_path / "trials").mkdir()
    (tmp_path / "project.py").write_text(RULE_SOURCE)
    (tmp_path / "trials/first.py").write_text("from project import custom")
    assert parse_spec("trials/first.py:custom:lr=1").label == "custom lr=1"
