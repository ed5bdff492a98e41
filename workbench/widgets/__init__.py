"""The screen: ipywidgets, messages to the grid, and plotly figures."""
