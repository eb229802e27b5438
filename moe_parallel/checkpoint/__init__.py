"""Our checkpoint format, from which a run resumes at any layout."""
