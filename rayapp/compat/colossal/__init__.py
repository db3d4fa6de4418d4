"""`rayapp colossal`: the data preparation of ColossalChat."""
