"""Running a program behind its contract."""
