"""The health record: HL7 v2 and FHIR become events, and events become visits. Start at `assembly.py`."""
