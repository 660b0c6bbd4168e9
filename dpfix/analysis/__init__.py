"""What each value in a project is, and on which device it lives."""
