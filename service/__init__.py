"""Running the flows: Prefect servers, deployments, and `serve`."""
