"""The plain data that users give and get, and the checks on it. Nothing here imports torch."""
