"""What a run would cost, and whether it fits, before anyone is recruited."""
