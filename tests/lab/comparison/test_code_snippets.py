"""The printed code: its optimizer, its parameter groups and its schedule."""

import copy
import dataclasses
import itertools

import pytest
import torch
from torch import nn

from talweg import lab, optim, rules
from talweg.lab.comparison.code_snippets import Schedule, format_code
from talweg.lab.optimizer_spec import parse_spec
from tests.lab.comparison.problems import (
    make_classification_problem,
    make_quadratic_problem,
    make_scalar_model,
)

pytestmark = [pytest.mark.cpu, pytest.mark.lab, pytest.mark.usefixtures("shorten_timings")]


def execute_code(code, model):
    namespace = {"model": model}
    exec(code, namespace)
    return namespace["optimizer"], namespace.get("scheduler")


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("sgd", "SGD(model.parameters(), lr=0.001)"),
        ("momentum:lr=0.1", "SGD(model.parameters(), lr=0.1, momentum=0.9)"),
        ("adam:beta2=0.9", "Adam(model.parameters(), lr=0.001, betas=(0.9, 0.9))"),
        ("adamw:weight_decay=0", "AdamW(model.parameters(), lr=0.001, weight_decay=0.0)"),
        ("muon:lr=0.02,momentum=0.8", "optim.Muon(model, lr=0.02, momentum=0.8)"),
        ("normuon:adamw_beta1=0.8", "optim.NorMuon(model, lr=0.001, adamw_betas=(0.8, 0.95))"),
        ("soap:weight_decay=0.1", "optim.SOAP(model, lr=0.003, weight_decay=0.1)"),
        ("rprop:weight_decay=0.5", "from_rule('rprop')(groups, weight_decay=0.5)"),
        *((rule, "") for rule in rules.RULES),
        ("adamw:decoupled_weight_decay=false", ""),
        ("momentum:nesterov=true,dampening=0.5", ""),
        ("sgd:weight_decay=0.1,decoupled_weight_decay=true", ""),
        ("nadam:form=ruder,max_grad_norm=0.1", ""),
        ("rprop:step_max=inf", ""),
    ],
)
def test_printed_code_matches_rule(rule, call):
    spec = parse_spec(rule)
    code = format_code(spec, Schedule("constant", 3))
    assert call in code
    model = make_scalar_model()
    head = nn.Linear(1, 1)  # so that a matrix rule takes `model` as a hidden layer
    optimizer, _ = execute_code(code, nn.Sequential(model, head))
    reference_model = make_scalar_model()
    class_options = {"max_grad_norm": 1.0} if rule == "lamb" else {}  # optim.LAMB clips by default
    reference_optimizer = optim.from_rule(spec.rule)(
        reference_model.parameters(), **spec.hyperparameters, **class_options
    )
    for gradient in (1.0, -0.25, 3.0):
        model.weight.grad = torch.full((1, 1), gradient)
        reference_model.weight.grad = torch.full((1, 1), gradient)
        optimizer.step()
        reference_optimizer.step()
    assert model.weight.item() == reference_model.weight.item() != 1


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_schedule_matches_torch_schedulers(schedule):
    """The gradient is 1, so each step lowers the loss by its learning rate."""
    data = torch.ones(2, 1), torch.ones(2, 1)
    problem = lab.Problem(make_scalar_model, data, lambda output, _: output.mean())
    (entry,) = lab.compare(problem, "sgd:lr=0.01", steps=30, schedule=schedule)

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    schedulers = torch.optim.lr_scheduler
    warmup = schedulers.LinearLR(optimizer, 1 / 3, total_iters=2)
    if schedule == "linear":
        decay = schedulers.LinearLR(optimizer, 1, 0, total_iters=27)
    else:
        decay = schedulers.CosineAnnealingLR(optimizer, 27)
    scheduler = schedulers.SequentialLR(optimizer, [warmup, decay], milestones=[3])
    lrs = []
    for _ in range(30):
        lrs.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    distances = [0, *itertools.accumulate(lrs)]
    for point in entry.runs[0].curve:
        assert point.loss == pytest.approx(1 - distances[point.step], abs=1e-6)


@pytest.mark.parametrize(
    "rule", ["adamw:lr=0.1,weight_decay=0.5", "schedule_free_adamw:lr=0.1", "muon:lr=0.05"]
)
@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_pasted_code_reproduces_reported_loss(rule, schedule):
    inputs, labels = make_classification_problem().train
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    problem = lab.Problem(
        copy.deepcopy(model), (inputs, labels), nn.CrossEntropyLoss(), validation=(inputs, labels)
    )
    comparison = lab.compare(problem, rule, steps=20, batch_size="full", schedule=schedule)

    optimizer, scheduler = execute_code(comparison.code, model)
    for _ in range(20):
        optimizer.zero_grad()
        problem.loss(model(inputs), labels).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    with optimizer.eval_weights():
        loss = problem.loss(model(inputs), labels).item()
    assert comparison.records()[0]["validation_loss"] == pytest.approx(loss, rel=1e-3)


@pytest.mark.parametrize(
    ("rule", "schedule", "expected_warmup_steps"),
    [
        ("schedule_free_adamw", "linear", 5),
        ("schedule_free_adamw:warmup_steps=2", "linear", 2),
        ("schedule_free_adamw", "constant", 0),
        ("rprop", "linear", None),
    ],
)
def test_self_scheduled_rule_gets_no_scheduler(rule, schedule, expected_warmup_steps):
    code = lab.compare(make_quadratic_problem(), rule, steps=50, schedule=schedule).code
    optimizer, scheduler = execute_code(code, make_scalar_model())
    assert scheduler is None
    assert optimizer.defaults.get("warmup_steps") == expected_warmup_steps


@pytest.mark.parametrize(
    "rule", ["adamw:lr=0.1,weight_decay=0.5", "sgd:lr=0.1,weight_decay=0.5", "muon:lr=0.1,weight_decay=0.5"]
)
def test_weight_decay_skips_biases_and_norms(rule):
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.BatchNorm1d(2))
    optimizer, _ = execute_code(format_code(parse_spec(rule), Schedule("constant", 1)), model)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert [parameter.mean().item() for parameter in model.parameters()] == pytest.approx(
        [0.95, 1, 1, 1, 1, 1]
    )


@pytest.mark.parametrize(
    "rule", ["adam:ema_decay=0.5", "adamw:ema_decay=0.5", "rprop:ema_decay=0.5,weight_decay=0.1"]
)
def test_ema_is_evaluated_on_model_with_batch_norm(rule):
    problem = dataclasses.replace(
        make_classification_problem(), model=lambda: nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    )
    assert lab.compare(problem, rule).best is not None


@pytest.mark.parametrize("rule", rules.RULES)
def test_every_rule_lowers_validation_loss(rule):
    problem = make_classification_problem(200)
    problem = dataclasses.replace(
        problem, model=lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    )
    (entry,) = lab.compare(problem, rule)
    curve = entry.runs[0].curve
    assert curve[-1].validation_loss < curve[0].validation_loss
    assert "from_rule" not in entry.code
