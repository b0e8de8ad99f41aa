"""Bytes between members: messages, signatures, the roster, MQTT links and the embedded broker."""
