"""Tables and plots of plain arrays."""
