"""Integration with Hugging Face's `Trainer`."""

from collections.abc import Iterator, Mapping
from typing import Any, override

from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from talweg.graph.annotations import get_parameters
from talweg.optim import torch_internals
from talweg.optim.adafactor import Adafactor
from talweg.optim.base import RuleOptimizer
from talweg.optim.classes import AdamW
from talweg.optim.wrappers import find_rule_optimizer

# The update of Trainer's own `optim="adafactor"`. Its epsilon of 1e-30 bounds a square, and talweg's a root.
_ADAFACTOR_KWARGS = {"relative_step": False, "scale_parameter": False, "eps": (1e-15, 1e-3)}


def for_trainer(
    args: TrainingArguments, optimizer: type[Optimizer] = AdamW, /, **options: Any
) -> tuple[type[Optimizer], Any]:
    """Return a value for `Trainer`'s `optimizer_cls_and_kwargs` that follows the training arguments.

        Trainer(model, args, optimizer_cls_and_kwargs=for_trainer(args), callbacks=[EvalWeightsCallback()])

    Every class receives `learning_rate`. A class with betas also receives those of `adam_beta1`,
    `adam_beta2` and `adam_epsilon` that differ from their defaults in `TrainingArguments`. A talweg class
    receives the model as `module`. Trainer itself creates the weight decay groups, clips and schedules.
    `Adafactor` takes `learning_rate` as an absolute step size, as with `optim="adafactor"`.

    Args:
        args: the arguments that `Trainer` receives.
        optimizer: the optimizer class.
        options: further keywords for the class, such as `state_dtype`. They take precedence over `args`.

    Returns:
        The class and its keyword arguments.

    Raises:
        TypeError: if `args` or `optimizer` has the wrong type.
        ValueError: if Trainer would override `weight_decay`, or clip before `max_grad_norm` does.
    """
    if not hasattr(args, "learning_rate"):
        raise TypeError(f"for_trainer() takes the TrainingArguments first, got {args!r}")
    if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
        raise TypeError(f"for_trainer() takes an optimizer class, such as optim.AdamW, got {optimizer!r}")
    if "weight_decay" in options:
        raise ValueError("Trainer's decay groups would override weight_decay; set it in TrainingArguments")
    if options.get("max_grad_norm") and args.max_grad_norm:
        raise ValueError(
            f"Trainer would first clip to {args.max_grad_norm}; to clip inside the step instead, "
            "set max_grad_norm=0 in TrainingArguments"
        )
    return optimizer, _LazyKwargs(args, optimizer, options)


class EvalWeightsCallback(TrainerCallback):
    """Makes checkpoints and the trained model hold the evaluation weights of a talweg optimizer.

    Trainer itself calls `optimizer.eval()` before it evaluates, but not before it saves or finishes. The
    optimizer's state holds the training weights, so a resumed run continues exactly.
    """

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        optimizer = find_rule_optimizer(kwargs["optimizer"])
        if optimizer is not None:
            optimizer.set_default_module(kwargs["model"])

    @override
    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        optimizer = find_rule_optimizer(kwargs["optimizer"])
        if optimizer is not None:
            optimizer.train()

    @override
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_save:
            self.on_epoch_end(args, state, control, **kwargs)

    @override
    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # This is also the last event before Trainer loads the best model, which must not be replaced later.
        optimizer = find_rule_optimizer(kwargs["optimizer"])
        if optimizer is not None:
            optimizer.eval()


class _LazyKwargs(Mapping[str, Any]):
    """Keyword arguments that are computed when Trainer creates the optimizer.

    By then the model exists, and a hyperparameter search has written its values to the training arguments.
    """

    def __init__(self, args: TrainingArguments, optimizer: type[Optimizer], options: dict[str, Any]) -> None:
        self._args = args
        self._optimizer = optimizer
        self._options = options
        # A subclass may forward keywords without naming them, so its base classes count too.
        self._defaults = {
            name: parameter.default
            for base in reversed(optimizer.__mro__)
            if issubclass(base, Optimizer)
            for name, parameter in get_parameters(base).items()
        }

    def _build_kwargs(self) -> dict[str, Any]:
        kwargs: dict[str, Any] = {"lr": self._args.learning_rate} if "lr" in self._defaults else {}
        kwargs |= self._build_adam_kwargs()
        if issubclass(self._optimizer, Adafactor):
            kwargs |= _ADAFACTOR_KWARGS
        # Trainer passes only its parameter groups to the class.
        trainer_locals = torch_internals.find_caller_locals("create_optimizer") or {}
        if "opt_model" in trainer_locals and self._accepts_module():
            kwargs["module"] = trainer_locals["opt_model"]
        return kwargs | self._options

    def _accepts_module(self) -> bool:
        if not issubclass(self._optimizer, RuleOptimizer):
            return False
        parameters = get_parameters(self._optimizer)
        return "module" in parameters or any(value.kind is value.VAR_KEYWORD for value in parameters.values())

    def _build_adam_kwargs(self) -> dict[str, Any]:
        """Return the keywords for the `adam_*` arguments that were changed from their defaults."""
        argument_names = {"beta1": "adam_beta1", "beta2": "adam_beta2", "eps": "adam_epsilon"}
        changed_values = {
            name: getattr(self._args, argument_name)
            for name, argument_name in argument_names.items()
            if getattr(self._args, argument_name) != getattr(TrainingArguments, argument_name)
        }
        if "adamw_betas" in self._defaults:  # Muon's own `eps` has another meaning
            first_beta, second_beta = self._defaults["adamw_betas"]
            return {
                "adamw_betas": (
                    changed_values.get("beta1", first_beta),
                    changed_values.get("beta2", second_beta),
                ),
                "adamw_eps": changed_values.get("eps", self._defaults["adamw_eps"]),
            }
        has_separate_betas = {"beta1", "beta2"} <= self._defaults.keys()
        if not has_separate_betas and "betas" not in self._defaults:
            return {}
        if "betas" in self._options:
            changed_values = {name: value for name, value in changed_values.items() if name == "eps"}
        kwargs = {name: value for name, value in changed_values.items() if name in self._defaults}
        if not has_separate_betas:
            betas = self._defaults["betas"]
            if not isinstance(betas, tuple | list):  # the class has no default
                kwargs["betas"] = self._args.adam_beta1, self._args.adam_beta2
            elif changed_values.keys() & {"beta1", "beta2"}:
                first_beta = changed_values.get("beta1", betas[0])
                second_beta = changed_values.get("beta2", betas[1])
                kwargs["betas"] = first_beta, second_beta, *betas[2:]
        return kwargs

    def __getitem__(self, name: str) -> Any:
        return self._build_kwargs()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._build_kwargs())

    def __len__(self) -> int:
        return len(self._build_kwargs())
