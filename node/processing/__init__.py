"""The analysis queue, its worker pool, and the tasks that workers run."""
