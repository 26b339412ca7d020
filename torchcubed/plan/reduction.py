"""The one form of every reduction: start, add a chunk, merge, finish."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# An array, or a dict of them. Each broadcasts to the shape of the state's chunk.
State = Any


@dataclass(frozen=True)
class Reduction:
    """A task adds chunks in order to one state. The planner chooses how many go to each task.

    `merge` must be associative. It need not commute: the earlier state always comes first.
    """

    # The state of one chunk of each operand.
    start: Callable[..., State]
    merge: Callable[[State, State], State]
    # The result, from the state of all the chunks. With None the state is the result.
    finish: Callable[[State], Any] | None = None
    # `merge(state, start(*chunks))`, where there is a quicker way to it.
    add: Callable[..., State] | None = None
    # Whether chunks may be joined end to end along a reduced axis and added as one.
    ignores_chunking: bool = False
    # For a `start` and an `add` that hold the state in a form of their own: back to the usual one.
    close: Callable[[Any], State] | None = None

    def closed(self, state: Any) -> State:
        return state if self.close is None else self.close(state)

    def finished(self, state: Any) -> Any:
        return self.closed(state) if self.finish is None else self.finish(self.closed(state))

    def whole(self, *chunks: Any, **where: Any) -> Any:
        """The result, where one chunk of each operand holds all that is reduced."""
        return self.finished(self.start(*chunks, **where))

    def added(self, state: State | None, *chunks: Any, **where: Any) -> State:
        if state is None:
            return self.start(*chunks, **where)
        if self.add is not None:
            return self.add(state, *chunks, **where)
        return self.merge(state, self.start(*chunks, **where))
