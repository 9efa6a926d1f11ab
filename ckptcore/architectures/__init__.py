"""What is known about models and their names. The engine knows none of it."""
