"""A short copy of a study on phantoms, with its real keys, network and model.

The copy has another id, so nothing signed in it counts in the study, and each site keeps its
account in a throwaway ledger.
"""
