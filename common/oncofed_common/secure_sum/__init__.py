"""The t-of-n homomorphic secure sum. docs/protocol.md describes it.

Each site encrypts under a fresh RLWE key and Shamir-shares only that key. The server adds the
ciphertexts, and any t sites release the key of the sum. Nothing here takes a seed.
"""
