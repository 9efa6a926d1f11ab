"""A run's lock on its destination, and the files that its stages leave for one another."""
