import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_file_that_the_architecture_names_exists():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", text))
    assert "lazy/build.py" in named
    package = ROOT / "torchcubed"
    missing = [
        name
        for name in sorted(named)
        if not (ROOT / name).exists() and not any(package.rglob(name))
    ]
    assert missing == []
