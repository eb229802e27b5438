"""Our checkpoint format, which resumes at any layout."""
