"""Reaches other frameworks, none of which is needed to import this package."""

import importlib
from typing import Any


def require(module: str) -> Any:
    """Imports ``module``. Its package and the extra that installs it have the same name."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or package).partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"This needs the package {package}: install the extra jaxrnn[{package}].", name=package
        ) from error


def package_of(thing: Any) -> str:
    """The top-level package that defines a class or function."""
    return (getattr(thing, "__module__", None) or "").partition(".")[0]


def comes_from(package: str, value: Any) -> bool:
    """Whether ``value`` is an instance of one of ``package``'s classes, without importing it."""
    return any(package_of(cls) == package for cls in type(value).__mro__)


def definer(value: Any, method: str) -> type | None:
    """The class whose ``method`` a value uses. A subclass that keeps it computes the same."""
    return next((cls for cls in type(value).__mro__ if method in vars(cls)), None)
