import threading
import warnings

import pytest

from torchcubed.devices.quiet import ignoring_warnings


@pytest.mark.filterwarnings("error")
def test_threads_that_overlap_silence_only_themselves_and_leave_the_filters():
    before, entered, may_leave = list(warnings.filters), threading.Event(), threading.Event()

    def other():
        with ignoring_warnings():
            entered.set()
            may_leave.wait()

    (thread := threading.Thread(target=other, daemon=True)).start()
    entered.wait()
    with pytest.raises(UserWarning):
        warnings.warn("heard", stacklevel=1)
    with ignoring_warnings():
        may_leave.set()
        thread.join()
        warnings.warn("not heard", stacklevel=1)
    assert warnings.filters == before
