"""Makes a class a static pytree, without the half second that importing JAX takes."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T", bound=type)


def static_pytree(cls: T) -> T:
    """Register the class now if JAX has been imported, and otherwise as soon as it is."""
    if "jax" in sys.modules:
        sys.modules["jax"].tree_util.register_static(cls)
    else:
        sys.meta_path.insert(0, _AfterJax(cls))
    return cls


class _AfterJax:
    """An import hook that acts once, when `import jax` has finished."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        found: Any = PathFinder.find_spec(name, path, target) if name == "jax" else None
        if found is None:
            return None
        execute = found.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            module.tree_util.register_static(self.cls)

        found.loader.exec_module = execute_and_register
        return found
