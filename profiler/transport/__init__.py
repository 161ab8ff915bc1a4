"""How records travel: packets, their codec, MQTT, and the spool."""
