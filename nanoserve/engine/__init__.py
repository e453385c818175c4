"""Takes requests in, runs the steps, and makes the outputs. Start at `Engine._run_batch`."""
