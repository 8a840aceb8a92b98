"""A folder a scenario: a way in which requests arrive while a trial measures."""
