"""Router replay (R3): recording which experts the tokens chose, and having a later forward choose the same."""
