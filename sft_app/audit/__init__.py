"""`audit`: ranks a run's rows by how wrong they look."""
