"""The packages that epviz can work without: importing them, and knowing their objects."""

import importlib
from types import ModuleType

# Modules whose package goes by another name.
_PACKAGES = {"pygame": "pygame-ce", "ray": "ray[rllib]"}


def is_a(value: object, package: str, *names: str) -> bool:
    """`isinstance` for some classes of a package that need not be installed."""
    kinds = type(value).__mro__
    return any(k.__name__ in names and k.__module__.partition(".")[0] == package for k in kinds)


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, which comes with epviz's extra named `extra`.

    Raises:
        ModuleNotFoundError: It, or a package that it needs, is not installed. The message names
            the package and the command that installs it.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        wanted = module.partition(".")[0]
        missing = (error.name or module).partition(".")[0]
        package = _PACKAGES.get(wanted, wanted)
        if missing == wanted:
            problem, install = f"This needs {module}, which is not installed.", f'"{package}"'
        else:
            problem = f"This needs {module}, which needs {missing}, which is not installed."
            install = f'"{package}" "{_PACKAGES.get(missing, missing)}"'
        raise ModuleNotFoundError(
            f"{problem} Run `pip install {install}`, or install epviz with its {extra!r} extra: "
            f'`pip install ".[{extra}]"` in its checkout.',
            name=error.name,
        ) from error
