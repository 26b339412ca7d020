from tests.devices.values import *  # noqa: F403
