"""Training on several processes: the launcher, the process group and the parallel strategies."""
