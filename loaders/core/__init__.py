"""What every processor shares: the load plan, the Backend interface, weights and the report."""
