"""What `oncofed site check` tests. None of it spends budget or sends anything about patients."""
