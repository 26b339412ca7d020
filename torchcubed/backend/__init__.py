"""Everything that knows Cubed: the hooks, the Spec's options, the planner and the task runner."""

from torchcubed.backend.loading import import_cubed

import_cubed()
