"""Physical features of an organ, on fixed public scales that do not depend on the cohort."""
