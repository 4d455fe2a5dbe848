"""Who may take part in a run: keys, invitations, the organiser's decrees and the handshake."""
