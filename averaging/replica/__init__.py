"""This peer's model, optimizer and scheduler, and how their state is read and written."""
