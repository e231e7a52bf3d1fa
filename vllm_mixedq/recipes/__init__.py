"""Recipe files, name matching, checkpoint configs, and the resolver that joins them. No torch here."""
