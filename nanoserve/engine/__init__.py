"""Takes requests in, runs the steps, and turns tokens into outputs. Start at `Engine.step`."""
