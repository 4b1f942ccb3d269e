"""What a model is worth: statistics with the patient as the unit, and the report."""
