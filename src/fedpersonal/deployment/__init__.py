"""Setting up a federation of real machines, and rehearsing it on one."""
