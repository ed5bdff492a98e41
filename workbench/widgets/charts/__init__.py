"""Plotly figures of captures and runs."""
