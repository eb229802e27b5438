"""From a conversation to its text under a chat template, and the spans of it that the assistant writes."""
