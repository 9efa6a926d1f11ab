"""The Prefect flows: `convert`, `on_training_finished`, `sweep` and `audit`."""
