"""Build the API reference from the docstrings, with pdoc.

python docs/make_api.py OUTPUT_DIRECTORY
"""

import argparse
import importlib
import warnings
from pathlib import Path

import pdoc

from talweg import Rule, rules

MODULES = {
    "talweg": None,
    "talweg.optim": None,
    "talweg.optim.base": ["RuleOptimizer", "CommonOptions"],
    "talweg.optim.huggingface": ["for_trainer", "EvalWeightsCallback"],
    "talweg.optim.lightning": ["EvalWeightsCallback"],
    "talweg.ops": None,
    "talweg.rules": [*rules.RULES, "find"],
    "talweg.schedules": None,
    "talweg.lab": None,
    "talweg.arrays.descent": ["Result", "Step"],
    "talweg.engine.engine": ["Norms"],
    "talweg.engine.report": ["PlanReport", "BackendAssignment", "Route"],
}
"""The documented names of each module. None stands for the module's `__all__`."""

PUBLIC_MEMBERS = {
    "Rule": ["reports", "with_defaults"],
    "Value": ["ndim", "shape", "size", "T"],
    "PlanReport": [],
    "CommonOptions": [],
    "EvalWeightsCallback": [],
    "RuleOptimizer": [
        *("step", "zero_grad", "backward_step", "add_param_group", "state_dict", "load_state_dict"),
        *("eval_weights", "eval_state_dict", "eval", "train"),
        *("plan", "grad_norm", "skipped_steps", "get_norms", "decode_state"),
    ],
    "Comparison": ["code", "common_loss", "records", "to_json", "figure", "save"],
}
"""The members to show, including inherited ones, of the classes that also have internal members."""


def is_forwarded(value):
    return getattr(value, "__module__", getattr(value, "__name__", "")).startswith("torch.")


def load_module(module_name, names):
    """Return pdoc's description of a module, limited to `names`."""
    module = importlib.import_module(module_name)
    values = {name: getattr(module, name) for name in names or module.__all__}
    vars(module).update(values)  # pdoc does not call a module's __getattr__
    module.__all__ = [name for name, value in values.items() if not is_forwarded(value)]
    description = pdoc.doc.Module(module)
    for name, member in description.members.items():
        value = values[name]
        if isinstance(value, Rule):  # pdoc treats it as a variable, and ignores its docstring
            member.docstring = value.__doc__
        elif name in PUBLIC_MEMBERS:
            description.members[name] = describe_class(module_name, name, value)
        elif isinstance(member, pdoc.doc.Class):
            member.inherited_members = {}
        elif not member.docstring:
            member.docstring = find_annotation_docstring(name)
    return description


def describe_class(module_name, name, cls):
    """Return pdoc's description of a class, with its `PUBLIC_MEMBERS` as its own members."""
    description = pdoc.doc.Class(module_name, name, cls, (module_name, name))
    description.members = {key: description.members[key] for key in PUBLIC_MEMBERS[name]}
    for member in description.members.values():
        member.taken_from = (module_name, member.qualname)
    return description


def find_annotation_docstring(name):
    """Return the docstring of an annotation such as `Moment`, which pdoc does not follow through imports."""
    for module_name in ("talweg.graph.state_kinds", "talweg.graph.hyperparameters"):
        members = pdoc.doc.Module.from_name(module_name).members
        if name in members:
            return members[name].docstring
    raise ValueError(f"the public name {name} has no docstring")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory

    warnings.filterwarnings("error", module="pdoc")
    pdoc.render.configure(docformat="google")
    modules = {name: load_module(name, names) for name, names in MODULES.items()}
    pages = {"index.html": pdoc.render.html_index(modules), "search.js": pdoc.render.search_index(modules)}
    for name, module in modules.items():
        pages[name.replace(".", "/") + ".html"] = pdoc.render.html_module(module, modules)
    for relative_path, content in pages.items():
        path = output_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    print(f"The API reference is in {output_directory / 'index.html'}")


if __name__ == "__main__":
    main()
