"""Plans edits to a live model, with the widths, weights and optimiser state that follow."""
