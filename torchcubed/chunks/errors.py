"""The errors of reading and writing chunks, and making them say where they happened."""


class UnusualChunkError(ValueError):
    """The direct path can't decode a chunk, and has no proof that it is damaged: zarr decides."""


def lost_chunk() -> FileNotFoundError:
    """Every chunk of scratch is written, so a missing one never stands for the fill value."""
    return FileNotFoundError(
        "torchcubed stored this chunk, and it is gone. Something has purged the work_dir, or the "
        "workers don't share it: compute or persist the array again, with a work_dir that lasts"
    )


def explain(error: Exception, context: str) -> None:
    """Puts `context` in front of the message. The type and errno stay, for those who catch it."""
    if isinstance(error, OSError) and error.errno is not None and error.strerror:
        error.strerror = f"{context}: {error.strerror}"
        error.args = error.errno, error.strerror
    elif not error.args:
        error.args = (context,)
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{context}: {error.args[0]}",)
    if context not in str(error):  # a class that builds its message in its own way
        error.add_note(context)
