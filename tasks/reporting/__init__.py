"""What a run shows: logs, artifacts and events."""
