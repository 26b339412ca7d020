import threading
import warnings

import pytest
import zarr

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


@pytest.mark.filterwarnings("error")
def test_it_reaches_what_zarr_does_on_its_own_thread():
    with ignoring_warnings():
        assert zarr.create_array({}, shape=(1,), dtype="U2").shape == (1,)
    with pytest.raises(Warning, match="specification"):
        zarr.create_array({}, shape=(1,), dtype="U2")
