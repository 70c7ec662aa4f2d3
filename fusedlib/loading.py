"""Finding a user's function or Fusion from "module:name" or "path/to/file.py:name"."""

import sys
from importlib import import_module, invalidate_caches
from operator import attrgetter
from pathlib import Path
from typing import Any

from fusedlib.errors import InputError


def load(spec: str) -> Any:
    """A file's folder, or else the current one, joins `sys.path`, so that a worker finds it too."""
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise InputError(f"{spec!r} is not of the form module:name or file.py:name")
    folder, file = Path.cwd(), None
    if where.endswith(".py"):
        if not (file := Path(where).expanduser().resolve()).is_file():
            raise InputError(f"{spec}: there is no file {where}")
        folder, where = file.parent, file.stem
        while (folder / "__init__.py").is_file():
            folder, where = folder.parent, f"{folder.name}.{where}"
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    invalidate_caches()
    try:
        module = import_module(where)
    except (Exception, SystemExit) as error:
        raise InputError(f"{spec}: importing it raised {type(error).__name__}: {error}") from error
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise InputError(f"{spec}: another module is already named {where}; rename the file")
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise InputError(f"{spec}: {module!r} defines no {name}") from None
