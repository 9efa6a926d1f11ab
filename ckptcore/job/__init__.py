"""What people type: a job's options and sharding specs."""
