"""The processes of one machine as one peer. Rank 0 holds the identity and leads, and the others follow."""
