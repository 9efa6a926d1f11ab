"""verl's rank files as a target. The format `dtensor` reads them."""
