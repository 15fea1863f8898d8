"""What a replica lends to an environment: the policy, and processes for the user's code."""
