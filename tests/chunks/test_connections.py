"""How many requests an object store is sent at once."""

import pytest

from tests.support import run_python


@pytest.mark.slow
def test_s3_has_more_requests_in_flight_than_botocore_allows_by_default(tmp_path):
    """The server answers no request for a chunk until it holds forty."""
    code = """
        import functools, http.server, os, threading
        import cubed, numpy as np, torchcubed, zarr

        zarr.create_array("bucket/a", data=np.ones(200), chunks=(1,))
        arrivals, crowded = [], threading.Event()

        class Handler(http.server.SimpleHTTPRequestHandler):
            def do_GET(self):
                if "/c/" in self.path:
                    arrivals.append(self.path)
                    if len(arrivals) >= 40:
                        crowded.set()
                    # The first chunk may be read before anything is read ahead.
                    if len(arrivals) > 1 and not crowded.wait(30):
                        os._exit(1)
                super().do_GET()

        http.server.ThreadingHTTPServer.request_queue_size = 128
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
        stored = zarr.open_array("s3://bucket/a", mode="r", zarr_format=3)
        spec = cubed.Spec(allowed_mem="500MB", array_namespace=torchcubed)
        print(float(cubed.sum(cubed.from_array(stored, (1,), spec=spec)).compute()))
    """
    aws = {"EC2_METADATA_DISABLED": "true", "ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x"}
    aws["DEFAULT_REGION"] = "us-east-1"
    variables = {f"AWS_{name}": value for name, value in aws.items()}
    assert run_python(code, cwd=tmp_path, **variables) == "200.0\n"
