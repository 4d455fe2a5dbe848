"""One round: finding a group, seating it, auditing it and committing it."""
