"""Each transform maps recipes to recipes. None reads a weight."""
