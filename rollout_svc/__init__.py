"""The rollout service: one replica, which samples and scores."""
