"""Running a plan: executors, workers, memory budgets and resuming."""
