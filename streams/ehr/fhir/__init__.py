"""FHIR R4: the events in resources, polling a server, and predictions as resources."""
