"""From manifest rows to the network's inputs, for training and prediction alike."""
