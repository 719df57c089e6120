"""`talweg explain`: print a rule's documentation, hyperparameters, state, source and kernel."""

import argparse
import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from talweg import rules
from talweg.backends.llvm import jit
from talweg.backends.triton.codegen import generate_source
from talweg.compiler.buffer import ITEM_SIZES, QUANTIZATION_BLOCK_SIZE, STEP
from talweg.compiler.compile import CompiledRule, compile_rule
from talweg.compiler.kernel import Kernel
from talweg.compiler.lowering import CompileKey
from talweg.graph.hyperparameters import REQUIRED, Hyperparameter
from talweg.graph.rule import Rule
from talweg.graph.shape import count_dims
from talweg.lab.errors import InputError
from talweg.lab.optimizer_spec import RULE_SYNTAX, OptimizerSpec, format_value, parse_spec
from talweg.lab.output import format_columns

_COMPRESSED_STATE_DTYPES = ("bfloat16", "8bit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `talweg explain` to `parser`."""
    parser.add_argument("rule", nargs="?", help=f"{RULE_SYNTAX}; omit it to list the built-in rules")
    parser.add_argument(
        "--kernel",
        nargs="?",
        const="llvm",
        choices=("llvm", "asm", "triton"),
        help="also show the float32 kernel: LLVM IR (the default), this CPU's assembly, or Triton",
    )


def run_command(args: argparse.Namespace) -> None:
    """Print the description of `args.rule`, or the list of built-in rules if it is None."""
    if args.rule is not None:
        print(format_rule_description(parse_spec(args.rule, allow_missing=True), args.kernel))
    elif args.kernel:
        raise InputError("--kernel needs a rule, as in: talweg explain adam --kernel")
    else:
        print(format_rule_list())


def format_rule_list() -> str:
    """Return a table with the name, state size and summary of each built-in rule."""
    rows = [("rule", "bytes", "description")]
    for name, rule in rules.RULES.items():
        summary = _get_docstring(rule).partition("\n")[0]
        rows.append((name, f"{_count_state_bytes(OptimizerSpec(rule)):g}", summary))
    note = "bytes: optimizer state per float32 parameter. Show one rule with: talweg explain RULE"
    return "\n".join([*format_columns(rows), "", note])


def format_rule_description(spec: OptimizerSpec, kernel_language: str | None = None) -> str:
    """Return the description of `spec`, with its kernel if `kernel_language` is given."""
    sections = {
        "Hyperparameters": _format_hyperparameters(spec),
        "State": _format_state(spec),
        "Code": _format_source(spec.rule),
    }
    schedule = _compile_for_float32(spec).schedule
    if len(list(schedule.stages)) > 1:
        sections["Stages for a matrix"] = str(schedule)
    if kernel_language:
        sources = [_format_kernel(kernel, kernel_language) for kernel in schedule.kernels]
        sections[f"Kernel ({kernel_language})"] = "\n".join(sources)
    paragraphs = [spec.label, _get_docstring(spec.rule)]
    paragraphs += [f"{title}\n{textwrap.indent(body, '    ')}" for title, body in sections.items()]
    return "\n\n".join(filter(None, paragraphs))


def _get_docstring(rule: Rule) -> str:
    # `rule.__doc__` would fall back to the docstring of the Rule class.
    return inspect.cleandoc(vars(rule).get("__doc__") or "")


def _format_hyperparameters(spec: OptimizerSpec) -> str:
    overrides = spec.hyperparameters
    rows = [("name", "default", "allowed", "value" if overrides else "")]
    for name in spec.values:
        option = spec.rule.all_options[name]
        default = "required" if option.default is REQUIRED else format_value(option.default)
        value = format_value(overrides[name]) if name in overrides else ""
        rows.append((name, default, _format_allowed_values(option), value))
    return "\n".join(format_columns(rows))


def _format_allowed_values(option: Hyperparameter) -> str:
    if option.range is not None:
        return str(option.range)
    return ", ".join(map(str, option.choices)) or (
        "any constant" if option.takes_any_constant else "any string"
    )


def _compile_for_float32(spec: OptimizerSpec, state_dtype: str | None = None) -> CompiledRule:
    state_dtype = state_dtype or spec.hyperparameters.get("state_dtype") or "float32"
    static_options = spec.rule.get_static_options(spec.hyperparameters)
    return compile_rule(CompileKey(spec.rule, static_options, state_dtype=state_dtype))


def _count_state_bytes(spec: OptimizerSpec, state_dtype: str | None = None) -> float:
    """Return the bytes of state per element of a large square matrix. Vectors and scalars count as zero."""
    return sum(
        ITEM_SIZES[buffer.dtype] / (QUANTIZATION_BLOCK_SIZE if buffer.is_per_block else 1)
        for state_format in _compile_for_float32(spec, state_dtype).state_formats
        for buffer in state_format.buffers
        if count_dims(buffer.shape) == 2
    )


def _format_state(spec: OptimizerSpec) -> str:
    compiled_rule = _compile_for_float32(spec)
    rows = []
    for name, kind in spec.rule.states.items():
        is_stored = name in compiled_rule.rule_formats or name in spec.rule.global_inputs
        description = f"{kind.annotation}: {kind.description}"
        rows.append((name, description if is_stored else "not stored for a matrix with these options"))
    for state_format in compiled_rule.state_formats:
        if state_format not in compiled_rule.rule_formats.values() and state_format.name != STEP:
            rows.append((state_format.name, "added by talweg"))
    if not rows:
        return "None: 0 bytes per parameter."

    float32_bytes = _count_state_bytes(spec, "float32")
    sizes = [f"{float32_bytes:g} bytes per parameter in float32"]
    for state_dtype in _COMPRESSED_STATE_DTYPES:
        compressed_bytes = _count_state_bytes(spec, state_dtype)
        if compressed_bytes < float32_bytes:
            sizes.append(f"{compressed_bytes:.3g} with state_dtype={state_dtype}")
    return "\n".join([*format_columns(rows), "", ", ".join(sizes) + "."])


def _format_source(rule: Rule) -> str:
    functions = filter(None, [rule.function, rule.eval_weights_function])
    return "\n\n".join(map(_get_source_without_docstring, functions))


def _get_source_without_docstring(function: Callable[..., Any]) -> str:
    try:
        source = textwrap.dedent(inspect.getsource(function))
    except OSError:
        return f"# the source of {function.__name__} is not in a file"
    lines = source.splitlines()
    if function.__doc__:
        definition = ast.parse(source).body[0]
        if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition):
            docstring = definition.body[0]
            del lines[docstring.lineno - 1 : docstring.end_lineno]
    return "\n".join(lines).replace("  # fmt: skip", "")


def _format_kernel(kernel: Kernel, language: str) -> str:
    if language == "triton":
        return "\n".join(generate_source(kernel).functions.values())
    if language == "asm":
        return jit.emit_assembly(kernel, jit.get_host_target())
    return str(jit.get_host_target().build_module(kernel))
