"""What programs and the command line call: one module per operation."""
