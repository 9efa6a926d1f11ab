"""Each transform maps recipes to recipes. Only `dropped` reads any numbers."""
