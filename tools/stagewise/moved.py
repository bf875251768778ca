"""Keeps modules importable by the names that earlier releases gave them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGES = {
    "apply": "applier plan record transaction tree",
    "series": "diff edit_command export_command git names rebase rebase_command sdist "
    "upstream workbench",
}
NEW_NAMES = {
    f"stagewise.{name}": f"stagewise.{package}.{name}"
    for package, names in _PACKAGES.items()
    for name in names.split()
} | {
    f"stagewise.{name}_command": f"stagewise.{name}.command"
    for name in ("apply", "check", "verify")
}


class Finder:
    """An old name gives the very module that the new one does."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        """Answer only for an old name."""
        return ModuleSpec(name, self) if name in NEW_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own placeholder will do."""

    def exec_module(self, module: ModuleType) -> None:
        """Replace that placeholder."""
        sys.modules[module.__name__] = importlib.import_module(
            NEW_NAMES[module.__name__]
        )
