"""Every message that peers send, with its limits."""
