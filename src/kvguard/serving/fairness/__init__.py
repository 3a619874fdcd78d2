"""Fair service (G12): no tenant can take all of the queue, the threads or the scheduler's time."""
