"""Generated requests with verifiable constraints: the source `generated:instructions`."""
