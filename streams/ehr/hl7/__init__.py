"""HL7 v2: messages, the events in them, acknowledgements, and MLLP."""
