"""What `make test` adds to pytest and nbval."""
