"""One thin Prefect task per stage, and what the runs show in the UI."""
