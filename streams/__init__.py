"""Records in: the schema, file readers, sources, MIMIC, NHAMCS and the built-in cohort."""
