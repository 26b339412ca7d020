"""What a user can do about each kind of fallback."""

import re

from torchcubed._task import Fallback

# The first pattern that is found in "function: reason" decides.
_REMEDIES = {
    r"^torch\.compile: ": "Mend the compiler, or pass compile=False to the Spec to stop trying.",
    r"would not compile": "Remove what the compiler objects to, or pass compile=False to the Spec.",
    r"devices (lack this operation|are not trusted)": (
        "Move the array with to_device('cpu') first, so that its chunks do not go back and forth."
    ),
    r"devices lack": "Cast to a dtype that the device has, or use to_device('cpu') for this part.",
    r"^numpy\.asarray: |needs NumPy arrays": (
        "Keep the chunk as it is in your function, and use x.__array_namespace__() or "
        "torchcubed.tensor_function in place of code that needs a NumPy array."
    ),
    r"torch has no": "If this part is slow, use numbers: times as int64, labels as codes.",
}
_OTHERWISE = (
    "If this part is slow, write it with the Array API's functions, "
    "or in torch with torchcubed.tensor_function."
)


def remedy(fallback: Fallback) -> str:
    cause = f"{fallback.function}: {fallback.reason}"
    found = (advice for pattern, advice in _REMEDIES.items() if re.search(pattern, cause))
    return next(found, _OTHERWISE)
