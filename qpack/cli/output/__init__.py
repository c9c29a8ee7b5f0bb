"""How commands print: tables, progress bars and plots."""
