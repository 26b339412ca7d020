"""What only a few of the package's files may do. import-linter checks the imports."""

import re
from pathlib import Path

import torchcubed

PACKAGE = Path(torchcubed.__file__).parent


def files_with(pattern):
    sources = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    return {name for name, path in sources.items() if re.search(pattern, path.read_text("utf-8"))}


def test_only_the_code_that_names_the_users_line_looks_at_frames():
    looks = (
        r"_getframe|currentframe|inspect\.stack|getouterframes|(walk|extract)_stack\b"
        r"|\.f_(back|code|globals|locals)\b|\boutwards\("
    )
    assert files_with(looks) == {
        "compat/frames.py",
        "hooks/cubed/stacks.py",
        "hooks/replacing.py",
        "hooks/warning_lines.py",
    }


def test_the_package_knows_nothing_of_cubeds_tests():
    assert not files_with(r"cubed\.tests")


def test_only_compat_and_hooks_use_cubeds_private_names():
    private = r"(?<!self)\._(zarray|plan|new|finalize|rechunk_plan|map_blocks)\b"
    assert {name.partition("/")[0] for name in files_with(private)} == {"compat", "hooks"}
