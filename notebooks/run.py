"""Execute the notebooks and store their outputs: all of them, or those that are named."""

import argparse
import os
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

FOLDER = Path(__file__).resolve().parent
# Notices about downloads, and the path of each cell's temporary file, would be stored as output.
QUIET = {
    "IPYKERNEL_CELL_NAME": "<cell>",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}


def executed(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs. Its file is left alone."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as scratch:
        # Sockets in a private folder, rather than ports that any local user could reach.
        sockets = {"transport": "ipc", "ip": f"{scratch}/socket"} if os.name == "posix" else {}
        client = NotebookClient(
            notebook,
            config=Config(KernelManager=Config(sockets)),
            timeout=1200,
            record_timing=False,
            coalesce_streams=True,
            store_widget_state=False,
            resources={"metadata": {"path": str(FOLDER)}},
        )
        # With an empty kernel cache, a notebook shows what a new user would see.
        client.execute(env=os.environ | QUIET | {"TORCHCUBED_CACHE_DIR": f"{scratch}/kernels"})
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path)
    for path in parser.parse_args().notebooks or sorted(FOLDER.glob("*.ipynb")):
        print(path.name, flush=True)
        nbformat.write(executed(path), path)


if __name__ == "__main__":
    main()
