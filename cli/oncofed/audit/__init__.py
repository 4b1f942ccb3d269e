"""`oncofed audit`: attacks on your own simulated run, each beside a control without privacy."""
