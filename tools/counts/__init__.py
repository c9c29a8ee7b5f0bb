"""Counts of compiled and interpreted code, held to budgets. None is a timing."""
