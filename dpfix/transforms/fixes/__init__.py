"""How fixes are planned and written. Rules share these."""
