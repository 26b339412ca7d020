"""The installers of every hook. Each replacement takes what it replaces as its first argument."""

from torchcubed.hooks import optional, warning_lines, zarr
from torchcubed.hooks.cubed import (
    arrays,
    bug_fixes,
    namespace,
    plans,
    processes,
    routing,
    specs,
    targets,
)

_INSTALLERS = (
    specs.install,
    processes.install,
    arrays.install,
    plans.install,
    bug_fixes.install,
    namespace.install,
    routing.install,
    targets.install,
    zarr.install,
    optional.install,
    warning_lines.install,
)


def install() -> None:
    if not namespace.is_installed():
        for installer in _INSTALLERS:
            installer()
