"""What each value in a project is, and where it lives."""
