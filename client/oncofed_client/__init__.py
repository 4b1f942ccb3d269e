"""A hospital: its manifest and images, private training, the ledger, the site, prediction."""
