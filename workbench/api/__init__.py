"""What the user holds: the functions, the Workbench with its history, and captures."""
