"""The words in which both forms of an explanation describe a plan."""

from collections.abc import Iterator, Sequence

from torchcubed.diagnostics.description import StepFacts
from torchcubed.diagnostics.wording import counted, size


def headline(steps: Sequence[StepFacts]) -> str:
    if not steps:
        return "torchcubed plan: there is nothing to compute"
    tasks = sum(step.tasks for step in steps)
    read = sum(each.nbytes for step in steps for each in step.reads)
    written = sum(each.nbytes for step in steps for each in step.writes)
    return (
        f"torchcubed plan: {counted(len(steps), 'step')} and {counted(tasks, 'task')}, "
        f"reading {size(read)} and writing {size(written)} uncompressed"
    )


def title(step: StepFacts) -> str:
    return f"Step {step.number}: {step.title}"


def rows(step: StepFacts) -> Iterator[tuple[str, str]]:
    """Labelled lines. One with an empty label goes on from the line before."""
    where = f"{counted(step.tasks, 'task')} on {', '.join(step.devices)}"
    yield "runs", f"{where}, with up to {size(step.task_bytes)} in a task"
    if step.operations > 1:
        yield "fused", f"{step.operations} operations, with no array stored between them"
    for read in step.reads:
        yield "reads", f"{size(read.nbytes)} of {read.array}"
    for write in step.writes:
        where = "in memory if it fits and the executor is in-process"
        yield (
            "writes",
            f"{size(write.nbytes)} of {write.array}, {where if write.stays else 'to Zarr'}",
        )
        yield "", f"not fused further because {write.reason}"
    for failure in step.failures:
        yield "failed", f"on made-up values, so graphs may be missing: {failure}"
    if not step.graphs and not step.failures:
        yield "graphs", "none is recorded, so there is nothing to compile"
