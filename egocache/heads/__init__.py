"""Models that train on cached features, and their training and scoring."""
