"""The rounds of rounds.py in other frameworks, which run only where there is just loopback."""
