import pytest

from tests.cubed_suite.run import FILES, run


@pytest.mark.slow
def test_cubeds_own_tests_pass():
    """Without the executors that start processes, and the largest arrays: see `make test-cubed`.

    Some of them need Graphviz.
    """
    slow = "processes or quad_means or era5 or default_spec_config_override or rechunk_and_store"
    done = run(["-q", "--tb=line", "-k", f"not ({slow})"], FILES, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert int(done.stdout.split(" passed")[0].split()[-1]) > 424
