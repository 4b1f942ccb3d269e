"""The network, its starting weights, the global model between rounds, and the model folder."""
