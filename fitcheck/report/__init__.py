"""Views of results: terminal, Markdown, CSV and HTML."""
