"""A run's hold on its destination, and what its stages leave for one another there."""
