"""The service's decisions: what to export, where, and what to keep. Nothing here uses Prefect."""
