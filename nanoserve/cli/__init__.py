"""The command: its flags, the prompts that it reads and the results that it writes."""
