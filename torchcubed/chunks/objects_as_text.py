"""Python objects, such as cftime's dates, as text: Zarr has no dtype for them.

This is only for the arrays that a computation writes to its own work directory and reads back.
"""

import base64
import pickle
from typing import Any

import numpy as np

TEXT = np.dtypes.StringDType()


def to_text(objects: Any) -> np.ndarray:
    objects = np.asarray(objects, object)
    pickles = [base64.b64encode(pickle.dumps(each)).decode() for each in objects.flat]
    return np.array(pickles, TEXT).reshape(objects.shape)


def from_text(text: Any) -> np.ndarray:
    text = np.asarray(text, TEXT)
    objects = (pickle.loads(base64.b64decode(each)) for each in text.flat)
    return np.fromiter(objects, object, text.size).reshape(text.shape)
