"""Patient-level differential privacy: noise, accounting, the ledger, the policy and the gate."""
