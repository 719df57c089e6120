"""Integration with Lightning."""

from typing import TYPE_CHECKING, Any, override

from torch.utils.hooks import RemovableHandle

from talweg.optim.base import RuleOptimizer
from talweg.optim.wrappers import find_rule_optimizer

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    try:
        from lightning.pytorch import Callback, LightningModule, Trainer
    except ModuleNotFoundError:  # the same library under its other package name
        from pytorch_lightning import Callback, LightningModule, Trainer


class EvalWeightsCallback(Callback):
    """Makes validation, checkpoints and the fitted model use the evaluation weights of talweg optimizers.

        Trainer(callbacks=[EvalWeightsCallback()])

    A checkpoint's "state_dict" holds the evaluation weights. Its optimizer state holds the training weights,
    so a run that resumes with this callback continues exactly.
    """

    def __init__(self) -> None:
        self._optimizers: list[RuleOptimizer] = []
        self._state_dict_hook: RemovableHandle | None = None

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizers = map(find_rule_optimizer, trainer.optimizers)
        self._optimizers = [optimizer for optimizer in optimizers if optimizer is not None]
        if len(trainer.optimizers) == len(self._optimizers) == 1:
            self._optimizers[0].set_default_module(pl_module)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._remove_state_dict_hook()
        for optimizer in reversed(self._optimizers):
            optimizer.train()

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        # Lightning calls no callback before it reads the weights for a checkpoint.
        hook = _EnterEvalMode(self._optimizers)
        self._state_dict_hook = pl_module.register_state_dict_pre_hook(hook)  # type: ignore[no-untyped-call]

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_state_dict_hook()
        for optimizer in self._optimizers:
            optimizer.eval()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_start(trainer, pl_module)
        self._optimizers = []

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_state_dict_hook()
        self._optimizers = []

    def _remove_state_dict_hook(self) -> None:
        if self._state_dict_hook is not None:
            self._state_dict_hook.remove()
            self._state_dict_hook = None


class _EnterEvalMode:
    """A state dict pre-hook. A copy of it, as in a deep copy of the module, does nothing."""

    def __init__(self, optimizers: list[RuleOptimizer]) -> None:
        self._optimizers = optimizers

    def __call__(self, *args: Any) -> None:
        for optimizer in self._optimizers:
            optimizer.eval()

    def __reduce__(self) -> tuple[Any, ...]:
        return _EnterEvalMode, ([],)
