"""What the user holds: the functions, the Workbench, and the results Run and Capture."""
