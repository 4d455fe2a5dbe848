"""What a node can be in a run. Each role is composed of the services that it needs."""
