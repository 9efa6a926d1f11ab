"""An optimizer's state by parameter, and the forms in which torch saves such a state."""
