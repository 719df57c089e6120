"""Load objects from a user's Python file, given as `file.py:name`."""

import importlib.util
import keyword
import re
import sys
import traceback
from contextlib import redirect_stdout
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from talweg.graph.hyperparameters import format_suggestion
from talweg.lab.errors import InputError

# The groups are the file, the object's name, and the text after a second colon.
_REFERENCE = re.compile(r"(.+?\.py)(?::([^:]*)(?::(.*))?)?", re.DOTALL | re.IGNORECASE)


class ObjectReference(NamedTuple):
    """A global name in a Python file."""

    path: Path
    name: str

    def format_import(self) -> str:
        """Return a statement that binds `name` in a script in the working directory."""
        parts = self.path.with_suffix("").parts
        if all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
            return f"from {'.'.join(parts)} import {self.name}"
        return f"import runpy; {self.name} = runpy.run_path({str(self.path)!r})[{self.name!r}]"

    def load_object(self) -> Any:
        """Return the object. A file is executed at most once."""
        if not self.path.is_file():
            raise InputError(f"{self.path}: {'is not a file' if self.path.exists() else 'no such file'}")
        module = _import_file(self.path)
        if not hasattr(module, self.name):
            public_names = [name for name in vars(module) if not name.startswith("_")]
            hint = format_suggestion(self.name, public_names) if public_names else "it defines no names"
            raise InputError(f"{self.path} has no {self.name!r}; {hint}")
        return getattr(module, self.name)


def parse_reference(text: str) -> tuple[ObjectReference | None, str]:
    """Split `file.py:name:remainder`. Return `(None, text)` if `text` does not start with a Python file."""
    match = _REFERENCE.fullmatch(text)
    if match is None:
        return None, text
    file_name, name, remainder = match.groups("")
    if not name.strip():
        raise InputError(f"expected an object's name after {file_name}, as in {file_name}:name")
    return ObjectReference(Path(file_name).expanduser(), name.strip()), remainder


def format_user_error(error: BaseException, path: Path) -> str:
    """Format `error` with the innermost line of its traceback that is in the file `path`."""
    frames = traceback.extract_tb(error.__traceback__)
    line_numbers = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
    location = f"{path}, line {line_numbers[-1]}" if line_numbers else path
    return f"{location}: {type(error).__name__}: {error}"


def _import_file(path: Path) -> ModuleType:
    absolute_path = path.resolve()
    # Under the file's own name, sibling modules and DataLoader workers can import it too.
    module_name = path.stem
    while module_name in sys.modules:
        if getattr(sys.modules[module_name], "__file__", None) == str(absolute_path):
            return sys.modules[module_name]
        module_name += "_"
    loader = SourceFileLoader(module_name, str(absolute_path))
    module_spec = ModuleSpec(module_name, loader, origin=str(absolute_path))
    module_spec.has_location = True  # sets the module's __file__
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[module_name] = module
    sys.path.insert(0, str(absolute_path.parent))
    sys.path.append(str(Path.cwd()))  # the root of the user's project, as under `python -m talweg`
    saved_argv = sys.argv
    sys.argv = [str(path)]  # the file may parse its own arguments
    try:
        with redirect_stdout(sys.stderr):
            loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[module_name]
        raise InputError(f"could not import {format_user_error(error, path)}") from error
    finally:
        sys.argv = saved_argv
    return module
