"""Takes prompts from the data to the fleet, and brings scored groups back within the lag."""
