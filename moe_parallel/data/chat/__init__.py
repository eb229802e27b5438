"""Rendering a conversation with a chat template, and finding the spans of the text that the assistant writes."""
