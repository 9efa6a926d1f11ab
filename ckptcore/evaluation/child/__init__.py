"""The part of an evaluation that runs in the child process, with torch and transformers."""
